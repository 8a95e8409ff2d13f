"""A mechanism in one file: a flat fee, a discount for an update that helps, and three strikes."""

from pydantic import Field

from fmfl_flower.mechanism.protocol import Action, Admission, Assessment, Mechanism, Quote, State
from fmfl_flower.mechanism.terms import Terms, to_minor


class StrikeTerms(Terms):
    fee: float = Field(default=10, ge=0, description="The price of a round.")
    discount: float = Field(default=0.5, ge=0, le=1, description="Share off after a good update.")
    strikes: int = Field(default=3, ge=1, description="Bad updates in a row that end a membership.")


class Record(State):
    """It is saved with every round, so a resumed run remembers it."""

    strikes: dict[str, int] = Field(default_factory=dict)


class ThreeStrikes(Mechanism):
    name = "three-strikes"
    terms: StrikeTerms
    state: Record

    def screen(self, round_number, silos, rng):
        out = Admission(Action.BAR, f"{self.terms.strikes} updates in a row did not help")
        return {silo.name: out for silo in silos if self._is_out(silo.name)}

    def quote(self, round_number, silos, rng):
        helped = Quote(figures={"helped": 1}, reason="its last update lowered the loss")
        other = Quote(figures={"helped": 0}, reason="the full fee")
        return {
            silo.name: helped if self.state.strikes.get(silo.name) == 0 else other
            for silo in silos
            if not self._is_out(silo.name)
        }

    def price(self, figures):
        return to_minor(self.terms.fee * (1 - self.terms.discount * figures["helped"]))

    def review(self, evidence, rng):
        referee, strikes, assessments = evidence.current, self.state.strikes, {}
        if referee is None:
            raise ValueError("three-strikes judges by the validation loss: pass validation=")
        before = referee.loss()
        for name, update in evidence.live.items():
            gain = before - referee.loss(update.vector)
            strikes[name] = 0 if gain > 0 else strikes.get(name, 0) + 1
            assessments[name] = Assessment(
                suspended=self._is_out(name),
                contribution=gain,
                scale=float(gain > 0),
                reason=f"its update changed the validation loss by {-gain:+.3g}",
            )
        return assessments

    def set_standing(self, name, *, suspended, reason):
        self.state.strikes[name] = self.terms.strikes if suspended else 0

    def _is_out(self, name):
        return self.state.strikes.get(name, 0) >= self.terms.strikes
