"""The figures behind the built-in mechanisms' offers, held to the terms and to the lines.

A price that follows from its figures proves nothing if the figures can be chosen freely.
"""

import math
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any, NamedTuple

from fmfl_flower.ledger.records import Enrolment, Event, Line, Offer, Opening, Reply, Round, Status
from fmfl_flower.ledger.rules.breach import Breach, alike, require_equal, require_within
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.mechanism.registry import BUILT_IN
from fmfl_flower.mechanism.settlement import Credit
from fmfl_flower.mechanism.terms import to_major, to_minor

TERMS, LINES, ROUNDS = "the terms", "its own lines", "the earlier rounds"
CREDIT_ROUNDING = 1e-6
Enrolments = Mapping[str, Enrolment]


class Past(NamedTuple):
    """A silo before a round: its last line, and whether a reinstatement may have come since."""

    line: Line | None
    reinstated: bool

    @property
    def suspended(self) -> bool:
        return self.line is not None and self.line.status is Status.SUSPENDED


def agreed_costs(silos: Iterable[str], enrolments: Enrolments) -> dict[str, float] | None:
    """Return each silo's agreed cost, or None if one may have been enrolled off the record."""
    if not enrolments:
        return dict.fromkeys(silos, Enrolment().agreed_cost)
    try:
        return {name: enrolments[name].agreed_cost for name in silos}
    except KeyError:
        return None


class QuoteRules:
    """Knows nothing of the figures, as for a mechanism that is not built in."""

    on_trust = "the figures behind the offers"
    of_others = ""  # what only the whole ledger confirms

    def __init__(self, mechanism: Any, *, observe: bool) -> None:
        self._mechanism, self._observe = mechanism, observe
        self._terms: Any = mechanism.terms if mechanism else None
        # The ratio of the highest agreed cost to the lowest, if an extract states it.
        self.cost_spread: float | None = None

    def check(self, line: Line, past: Past, bought: Offer | None) -> bool:
        """Check a line, and return whether the lines settle its offer's contribution."""
        return True

    def open_round(self, entry: Round, enrolments: Enrolments) -> None:
        """Take note of a whole round before its lines are checked."""

    def check_round(self, entry: Round, enrolments: Enrolments) -> None:
        """Check what rests on all the silos' lines, once each has been checked alone."""


class _BuiltIn(QuoteRules):
    figures: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()  # the figures that are the same in all of a round's offers
    on_trust = ""

    def __init__(self, mechanism: Any, *, observe: bool) -> None:
        super().__init__(mechanism, observe=observe)
        self._earlier: Round | None = None

    def check(self, line: Line, past: Past, bought: Offer | None) -> bool:
        if bought and line.reply.is_sound:
            require_equal("a delivered share", line.delivered, self._delivered(line), source=LINES)
        if not (offer := line.offer):
            return True
        if offer.figures.keys() != set(names := self._figure_names(offer)):
            raise Breach(f"has an offer whose figures are not {', '.join(names)}")
        self._check_figures(offer, past)
        require_within("an effort", offer.effort, *self._effort(offer), source=TERMS)
        return self._check_contribution(line, offer, past)

    def check_round(self, entry: Round, enrolments: Enrolments) -> None:
        offers = {line.silo: line.offer for line in entry.lines if line.offer}
        for name in self.shared:
            if len({offer.figures.get(name) for offer in offers.values()}) > 1:
                raise Breach(f"its offers differ in {name}, which is the same for all")
        common = self._common_figures(offers) if offers else {}
        for silo, offer in offers.items():
            own = self._enrolled_figures(enrolments[silo].declared) if silo in enrolments else {}
            try:
                for name, right in common.items():
                    _hold(offer, name, right, source=ROUNDS)
                for name in own.keys() & offer.figures.keys():
                    _hold(offer, name, own[name], source="its enrolment")
            except Breach as breach:
                raise Breach(f"silo {silo!r} {breach}") from breach
        self._note_round(entry, self._purchases(entry))
        self._earlier = entry

    def _purchases(self, entry: Round) -> list[Offer]:
        if self._observe or self._earlier is None:
            return []
        served = {line.silo for line in entry.lines if line.event is Event.SERVED}
        return [line.offer for line in self._earlier.lines if line.offer and line.silo in served]

    def _figure_names(self, offer: Offer) -> tuple[str, ...]:
        return self.figures

    def _check_figures(self, offer: Offer, past: Past) -> None:
        """Hold the figures to the terms and to the silo's last line."""

    def _check_contribution(self, line: Line, offer: Offer, past: Past) -> bool:
        return True

    def _effort(self, offer: Offer) -> tuple[float, float]:
        return 1.0, 1.0

    def _delivered(self, line: Line) -> float:
        return 1.0

    def _common_figures(self, offers: Mapping[str, Offer]) -> dict[str, float]:
        """Return the figures that the earlier rounds fix for all of a round's offers."""
        return {}

    def _enrolled_figures(self, declared: Mapping[str, float]) -> dict[str, float]:
        return {}

    def _note_round(self, entry: Round, purchases: list[Offer]) -> None:
        """Remember what the next round's offers rest on."""


class _Screened(_BuiltIn):
    def check(self, line: Line, past: Past, bought: Offer | None) -> bool:
        if line.event is Event.BARRED and past.line and not past.suspended:
            raise Breach("was barred without being suspended")
        if bought and past.suspended and not past.reinstated:
            raise Breach("was served while it was suspended")
        return super().check(line, past, bought)


class _ByValue(_Screened):
    of_others = "the settlement's totals and the progress of each model"

    def __init__(self, mechanism: Any, *, observe: bool) -> None:
        from fmfl_flower.mechanism.verified.credit import credit_value

        super().__init__(mechanism, observe=observe)
        self._credit_value = credit_value
        self._relative_costs: dict[str, float] = {}
        self._absentees: set[str] = set()  # the silos that may have missed a round

    def open_round(self, entry: Round, enrolments: Enrolments) -> None:
        costs = agreed_costs((line.silo for line in entry.lines), enrolments) or {}
        usual = median(costs.values()) if costs else 1.0
        self._relative_costs = {name: cost / usual for name, cost in costs.items()}

    def check(self, line: Line, past: Past, bought: Offer | None) -> bool:
        late = past.line is None and not (line.offer and line.offer.round == 2)
        silent = line.reply is Reply.MISSING or (line.reply is Reply.NOT_ASKED and not line.answer)
        if late or silent or line.event.misses_round or line.status is Status.SUSPENDED:
            self._absentees.add(line.silo)
        if credit := line.credit:
            least = float(line.silo not in self._absentees)
            require_within("an attendance", credit.attendance, least, 1, source=LINES)
            require_within("a delivery", credit.delivery, 0, 1, source=TERMS)
            self._check_credit(line.silo, credit)
        elif not line.replaced:
            raise Breach("has a line without its credit")
        return super().check(line, past, bought)

    def _check_credit(self, silo: str, credit: Credit) -> None:
        if silo in self._relative_costs:
            costs = [self._relative_costs[silo]]
        elif self.cost_spread is not None:
            costs = [self.cost_spread, 1 / self.cost_spread]
        else:
            return
        values = [self._credit_value(credit, cost, self._terms) for cost in costs]
        if not min(values) - CREDIT_ROUNDING <= credit.value <= max(values) + CREDIT_ROUNDING:
            require_within("a credit", credit.value, min(values), max(values), source=LINES)

    def _figure_names(self, offer: Offer) -> tuple[str, ...]:
        return ("members", "rounds") if "rounds" in offer.figures else ("members",)

    def _common_figures(self, offers: Mapping[str, Offer]) -> dict[str, float]:
        return {"members": len(offers)}


class _Verified(_Screened):
    figures = ("contribution", "share", "p_min", "p_max")
    of_others = "the share of the server's cost, within its cap"

    def __init__(self, mechanism: Any, *, observe: bool) -> None:
        # Imported here, so that reading a statement loads no mechanism.
        from fmfl_flower.mechanism.verified.contribution import ORDINARY
        from fmfl_flower.mechanism.verified.pricing import cost_share

        super().__init__(mechanism, observe=observe)
        self._ordinary, self._cost_share = ORDINARY, cost_share
        self._unrecovered = 0
        self._relative_costs: dict[str, float] | None = {}  # as in the last round's lines
        self._cost_shifts: dict[str, float] = {}

    def open_round(self, entry: Round, enrolments: Enrolments) -> None:
        """A line sets a silo's cost against all silos' median, and an offer against the buyers'."""
        before, self._relative_costs, self._cost_shifts = self._relative_costs, None, {}
        if not (costs := agreed_costs((line.silo for line in entry.lines), enrolments)):
            return
        usual = median(costs.values())
        self._relative_costs = {name: cost / usual for name, cost in costs.items()}
        buyers = [line.silo for line in entry.lines if line.offer]
        if buyers and before is not None:
            usual = median(costs[name] for name in buyers)
            self._cost_shifts = {n: before.get(n, 1.0) * usual / costs[n] for n in buyers}

    def _check_figures(self, offer: Offer, past: Past) -> None:
        self._check_bounds(offer)
        _hold(offer, "share", 0, self._terms.share_cap)
        _hold(offer, "contribution", 0, math.inf)

    def _check_bounds(self, offer: Offer) -> None:
        _hold(offer, "p_min", self._terms.p_min)
        _hold(offer, "p_max", self._terms.p_max)

    def _check_contribution(self, line: Line, offer: Offer, past: Past) -> bool:
        terms, offered = self._terms, offer.figures["contribution"]
        if not terms.contribution:
            _hold(offer, "contribution", self._ordinary)
            return True
        if past.line is None:
            # A suspension that is carried over from an earlier run leaves nothing to start with.
            carried = line.status is Status.SUSPENDED or not terms.confidence
            last = 0.0 if carried and not offered else self._ordinary
        else:
            last = 0.0 if past.suspended else past.line.contribution
        if past.reinstated or (past.suspended and not terms.gamma_quality):
            return False  # a suspended silo's line shows 0, and not what it would be worth
        if line.silo in self._cost_shifts:
            right = last * self._cost_shifts[line.silo] ** terms.gamma_benefit
            _hold(offer, "contribution", right, source=LINES)
            return True
        if self.cost_spread is not None:
            leeway = self.cost_spread**terms.gamma_benefit
            _hold(offer, "contribution", last / leeway, last * leeway, source=LINES)
        elif not (offered and last):  # no agreed cost turns nothing into something
            _hold(offer, "contribution", last, source=LINES)
        return alike(offered, last)

    def _common_figures(self, offers: Mapping[str, Offer]) -> dict[str, float]:
        cap = self._terms.share_cap
        share = self._cost_share(unrecovered=self._unrecovered, buyers=len(offers), cap=cap)
        return {"share": share}

    def _note_round(self, entry: Round, purchases: list[Offer]) -> None:
        self._unrecovered += entry.cost - sum(to_minor(o.figures["share"]) for o in purchases)


class _Stackelberg(_Verified):
    shared = ("p_min", "p_max")
    on_trust = "where each round's price bounds lie within those of the terms"

    def _check_bounds(self, offer: Offer) -> None:
        terms, p_max = self._terms, offer.figures["p_max"]
        if offer.figures["p_min"] == p_max == terms.p_min:
            return  # no silo seemed able to pay more
        kept = 1 - terms.discount
        floor = min(terms.p_min, kept * terms.p_max)
        _hold(offer, "p_max", floor, terms.p_max)
        _hold(offer, "p_min", floor, kept * p_max)


class _Paper(_BuiltIn):
    figures = ("contribution", "server_cost", "cohort", "spread")
    shared = ("cohort",)
    of_others = "the server's cost, the cohort's size and the spread of prices"

    def __init__(self, mechanism: Any, *, observe: bool) -> None:
        super().__init__(mechanism, observe=observe)
        self._widest = self._terms.p_max - self._terms.p_min
        self._next = {"server_cost": 0.0, "cohort": 0.0, "spread": self._widest}

    def _check_figures(self, offer: Offer, past: Past) -> None:
        _hold(offer, "contribution", past.line.contribution if past.line else 0.0, source=LINES)
        _hold(offer, "spread", 0, self._widest + to_major(1))
        _hold(offer, "server_cost", 0, math.inf)
        _hold(offer, "cohort", 0, math.inf)

    def _common_figures(self, offers: Mapping[str, Offer]) -> dict[str, float]:
        # An observing run lets a bad reply spoil the model, and then measures no update.
        return {k: v for k, v in self._next.items() if not (k == "cohort" and self._observe)}

    def _note_round(self, entry: Round, purchases: list[Offer]) -> None:
        self._next["server_cost"] = to_major(entry.cost)
        self._next["cohort"] = sum(
            line.reply.is_sound and (line.event is Event.SERVED or entry.round == 1)
            for line in entry.lines
        )
        if prices := [offer.price for offer in purchases]:
            self._next["spread"] = to_major(max(prices) - min(prices))


class _Procurement(_BuiltIn):
    on_trust = "the bids, and who won"

    def _effort(self, offer: Offer) -> tuple[float, float]:
        return (self._mechanism._effort(offer.figures),) * 2

    def _delivered(self, line: Line) -> float:
        if "measured_share" not in line.figures:
            raise Breach("has a delivery that was not measured")
        return self._mechanism._judge(line.figures["measured_share"])[0]

    def _enrolled_figures(self, declared: Mapping[str, float]) -> dict[str, float]:
        if "efficiency" not in declared:
            return {}
        return {"efficiency": min(max(declared["efficiency"], 0.0), 1.0)}


class _Auction(_Procurement):
    shared = ("rival", "opening")

    def _figure_names(self, offer: Offer) -> tuple[str, ...]:
        before_bids = offer.round == 2 and "opening" in offer.figures
        return "efficiency", "output", "opening" if before_bids else "rival"

    def _check_figures(self, offer: Offer, past: Past) -> None:
        figures, terms = offer.figures, self._terms
        if "opening" in figures:
            for name, right in {"opening": 1, "efficiency": 0, "output": terms.worth}.items():
                _hold(offer, name, right)
            return
        _hold(offer, "efficiency", 0, 1)
        _hold(offer, "rival", 0, figures["efficiency"] if terms.select == "type" else 0)
        contract = self._mechanism.contract(figures["efficiency"], rival=figures["rival"])
        _hold(offer, "output", contract.output)


class _FixedJob(_Procurement):
    figures = ("efficiency", "paid_as", "output")

    def _check_figures(self, offer: Offer, past: Past) -> None:
        terms, bid = self._terms, offer.figures["efficiency"]
        _hold(offer, "efficiency", 0, 1)
        _hold(offer, "paid_as", 0 if getattr(terms, "truthful", False) else bid, bid)
        _hold(offer, "output", terms.job * terms.worth)


class _RepeatedGame(_BuiltIn):
    figures = ("examples", "effort")
    on_trust = "the examples that the game assigns"

    def _check_figures(self, offer: Offer, past: Past) -> None:
        _hold(offer, "effort", 0, 1)
        _hold(offer, "examples", 0, math.inf)

    def _effort(self, offer: Offer) -> tuple[float, float]:
        return (offer.figures["effort"],) * 2


class _PublicGoods(_BuiltIn):
    figures = ("receives", "rounds")
    shared = ("rounds",)
    on_trust = "how the transfers are shared among the silos"
    of_others = "that the transfers add up to nothing"

    def _check_figures(self, offer: Offer, past: Past) -> None:
        _hold(offer, "rounds", offer.round, self._terms.most_rounds)

    def check_round(self, entry: Round, enrolments: Enrolments) -> None:
        if sum(line.offer.price for line in entry.lines if line.offer):
            raise Breach("its transfers do not add up to nothing")
        super().check_round(entry, enrolments)


class _Contract(_BuiltIn):
    figures = ("examples", "rate", "link")
    shared = ("rate",)
    on_trust = "who is hired, for how many examples and at what rate"

    def _check_figures(self, offer: Offer, past: Past) -> None:
        for name in self.figures:
            _hold(offer, name, 0, math.inf)

    def _effort(self, offer: Offer) -> tuple[float, float]:
        return 0.0, 1.0

    def _enrolled_figures(self, declared: Mapping[str, float]) -> dict[str, float]:
        return {"link": declared["link_cost"]} if "link_cost" in declared else {}


RULES: dict[str, type[QuoteRules]] = {
    "fedavg": _BuiltIn,
    "verified": _Verified,
    "stackelberg": _Stackelberg,
    "paper": _Paper,
    "auction": _Auction,
    "auction-complete": _Auction,
    "price-first": _FixedJob,
    "randomized-auction": _FixedJob,
    "repeated-game": _RepeatedGame,
    "public-goods": _PublicGoods,
    "contract": _Contract,
}


def quote_rules(opening: Opening, mechanism: Mechanism | None) -> QuoteRules:
    built_in = type(mechanism) is BUILT_IN.get(opening.mechanism)
    kind = RULES.get(opening.mechanism, QuoteRules) if built_in else QuoteRules
    if built_in and opening.tariff:
        kind = _ByValue
    return kind(mechanism, observe=opening.observe)


def _hold(
    offer: Offer, figure: str, low: float, high: float | None = None, *, source: str = TERMS
) -> None:
    """Require a figure to be `low`, or between `low` and `high`."""
    value, high = offer.figures[figure], low if high is None else high
    if not low <= value <= high:
        require_within(f"an offer with a {figure}", value, low, high, source=source)
