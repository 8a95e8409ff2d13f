"""Why a member's share is high or low, and what would raise it, from its own records alone."""

from collections.abc import Iterator

from fmfl_flower.ledger.accounts import Account
from fmfl_flower.ledger.records import Bill, Opening, Status
from fmfl_flower.mechanism.settlement import Credit
from fmfl_flower.mechanism.verified.credit import credit_value
from fmfl_flower.mechanism.verified.terms import VerifiedTerms
from fmfl_flower.report.wording import counted, grounds, percent, sentence, share_error

# These choose the words only. A ratio this near to 1 is called ordinary.
ORDINARY = 0.1
NEGLIGIBLE = 0.02  # a factor that moves a share by less than this is not mentioned
# The measure of a member's data is rough, so only a larger gap is held against its rows.
BORNE_OUT = 0.5
MOST = 0.8  # of the classes, or of the rounds


def _is_ordinary(ratio: float) -> bool:
    return abs(ratio - 1) <= ORDINARY


class ShareExplanation:
    def __init__(self, bill: Bill, account: Account, opening: Opening) -> None:
        self._bill = bill
        self._suspension = account.reason if account.status is Status.SUSPENDED else None
        self._credit = account.credit or Credit(value=0, worth=0)
        self._replaced = bool(account.line and account.line.replaced)
        self._terms = VerifiedTerms.model_construct(None, **opening.terms)
        self._members = bill.pool.contributors

    def answers(self) -> dict[str, str]:
        """Return a member's two questions, with their answers."""
        found = {
            f"Why is your share {self._level}?": " ".join(self.reasons()),
            "What would raise it?": " ".join(self._remedies()),
        }
        return {question: answer for question, answer in found.items() if answer}

    @property
    def _level(self) -> str:
        share, error = self._bill.share, self._bill.share_error or 0
        if not share:
            return "zero"
        equal = 1 / self._members
        if _is_ordinary(share / equal):
            return "about average"
        level = "high" if share > equal else "low"
        return level if abs(share - equal) > 2 * error else f"{level}, though within its margin"

    def reasons(self) -> Iterator[str]:
        bill, credit = self._bill, self._credit
        if self._suspension is not None:
            yield "A suspended member has no share, and so gets no discount and no refund."
            yield sentence(f"On record: {grounds(self._suspension) or 'no reason'}")
            return
        if not bill.share:
            if self._replaced:
                yield "You came back under another name, which took over your share."
            elif not credit.worth:
                yield "No update of yours was found to teach the model anything."
            elif not credit.attendance:
                yield "You trained in none of the rounds after your first contact."
            else:
                yield "Your updates held no new work."
            return
        error = bill.share_error
        doubt = f", give or take {share_error(error, bill.share)} points" if error else ""
        yield (
            f"Your share of what the members contributed is {percent(bill.share)}{doubt}. The "
            f"average among {counted(self._members, 'contributing member')} is "
            f"{percent(1 / self._members)}."
        )
        if not self._terms.contribution:
            yield "The terms of this run count all members alike."
            return
        if self._terms.gamma_benefit:
            yield from self._data()
        yield from self._conduct()

    def _data(self) -> Iterator[str]:
        credit = self._credit
        ground = {
            "labels": "By what your updates taught the model about the validation rows",
            "loss": "By your number of rows, and how well your updates lowered the validation loss",
            "size": "This run had no validation data. By your number of rows alone",
        }[credit.basis]
        ordinary = _is_ordinary(credit.worth)
        worth = "about as much as" if ordinary else f"{credit.worth:.2f} times as much as"
        yield f"{ground}, your data is worth {worth} an average member's."
        if rows := credit.claimed_data:
            held = f"You hold {percent(rows)} of the rows"
            size = rows * self._members
            if not (ordinary or _is_ordinary(size)) and (size > 1) == (credit.worth > 1):
                held += f", which is {'more' if size > 1 else 'less'} than the average member"
            if self._rows_teach_little:
                held += (
                    ", but by a rough measure they taught only as much as "
                    f"{percent(credit.measured_data or 0)} would"
                )
            yield f"{held}."
        if self._lacks_classes:
            yield f"Your data teaches {credit.classes_taught:.0%} of the classes well."
        if credit.classes_led and self._members > 1:
            yield (
                f"For {counted(credit.classes_led, 'class', 'classes')}, it teaches more than all "
                "the other members' data together, which counts in your favour."
            )
        # An extract holds no enrolments, but what the other factors leave over is the cost's.
        factor = credit.value / (credit_value(credit, 1.0, self._terms) or credit.value)
        if abs(factor - 1) > NEGLIGIBLE:
            side = "below" if factor > 1 else "above"
            yield (
                f"Worth counts per unit of the cost agreed at enrolment. Yours is {side} the usual "
                f"one, which multiplies your contribution by {factor:.2f}."
            )

    def _conduct(self) -> Iterator[str]:
        credit = self._credit
        if self._share_with_full("delivery"):
            yield (
                f"Your updates counted for {credit.delivery:.0%} of full work, because they shrank "
                "more than the other members' did, or repeated earlier updates."
            )
        if self._share_with_full("attendance"):
            yield (
                f"Your attendance counted as {credit.attendance:.0%}, because you joined late, "
                "left early, or stayed out of more rounds than are forgiven."
            )
        elif not self._share_with_full("delivery"):
            yield "Your attendance and the strength of your updates did not hold it back."

    def _remedies(self) -> Iterator[str]:
        credit = self._credit
        if self._suspension is not None:
            yield (
                "Train on your own data, as each round asks. If you did, ask the operator to lift "
                "the suspension: the bills are then settled again."
            )
            return
        if self._replaced:
            return
        if not credit.worth:
            yield "Train on your own data, as each round asks, and send the result in time."
            return
        if share := self._share_with_full("attendance"):
            yield f"Taking part in every round would have given you about {percent(share)}."
        if share := self._share_with_full("delivery"):
            yield (
                "Training afresh in every round, on all your rows and for all the steps asked, "
                f"would have given you about {percent(share)}."
            )
        if self._bill.share and self._terms.contribution and self._terms.gamma_benefit:
            yield from self._better_data()

    def _better_data(self) -> Iterator[str]:
        if self._rows_teach_little or self._lacks_classes:
            yield (
                "Look for classes of which you have few rows, for wrong labels, and for rows that "
                "are repeated or off the topic. Any of these would explain your figures, and the "
                "operator cannot tell which it is."
            )
        yield {
            "labels": "More rows with correct labels raise a share, most of all in classes that "
            "other members lack. Copies of rows teach nothing new.",
            "loss": "More rows raise a share, and so do rows that are closer to the task on which "
            "the model is validated.",
            "size": "More rows raise a share: four times as many count twice as much.",
        }[self._credit.basis]

    @property
    def _rows_teach_little(self) -> bool:
        credit = self._credit
        # A member that was away taught less for that reason alone.
        if credit.measured_data is None or not credit.claimed_data or credit.attendance < MOST:
            return False
        return credit.measured_data < BORNE_OUT * credit.claimed_data

    @property
    def _lacks_classes(self) -> bool:
        taught = self._credit.classes_taught
        return taught is not None and taught < MOST

    def _share_with_full(self, factor: str) -> float | None:
        """Return its share had this factor been 1 and all else the same, if that is any higher."""
        credit, bill = self._credit, self._bill
        now, mended = (
            credit_value(facts, 1.0, self._terms)
            for facts in (credit, credit.model_copy(update={factor: 1.0}))
        )
        if mended <= (1 + NEGLIGIBLE) * now:
            return None
        value = mended * credit.value / now if now else mended
        return value / (bill.pool.credit - bill.credit + value)
