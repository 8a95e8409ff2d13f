"""One vocabulary for the labels of all tables, and the signs that they are no classes at all."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmfl_flower.errors import FmflError
from fmfl_flower.training.columns import Columns, filled
from fmfl_flower.training.inventory import listed
from fmfl_flower.training.records import as_text, plain
from fmfl_flower.training.rows import Indices
from fmfl_flower.training.tables import Table

# Screening holds a logit for each class and validation row, and those rows grow with the classes.
MOST_CLASSES = 5_000
# Up to this many different numbers can be a scale, such as half stars.
STEPS_OF_A_SCALE = 11
LETTERS_OF_AN_ALPHABET = 10
NUMBER = re.compile(r"[-+−]?[$€£]?(\d[\d ,.']*|[.,]\d+)(e[-+]?\d+)? ?[%€]?", re.IGNORECASE)
WHOLE = re.compile(r"(-?\d+)(?:\.0+|,00?)?")
SCIENTIFIC = re.compile(r"-?\d(\.\d+)?e\+0\d", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL)!)")
MISSING = re.compile(r"nan|n/?a|<na>|null|none|inf|\?|-", re.IGNORECASE)
TOTAL = re.compile(r"(grand )?(totals?|sum|count):?", re.IGNORECASE)
CLASS_COLUMNS = ("label", "class", "category", "intent", "topic")
AS_CLASSES = "If they are classes, set data.task={}."


@dataclass(frozen=True, eq=False)
class Categories:
    """A column's distinct values as text, and each row's place among them."""

    table: Table
    column: str
    names: list[str]
    codes: Indices

    @classmethod
    def of(cls, table: Table, column: str) -> Self:
        cells = table.data.column(column)
        if pa.types.is_nested(cells.type):
            raise _several_labels(table.name, column)
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        encoded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
        values, codes = encoded.dictionary.to_pylist(), np.asarray(encoded.indices, np.int64)
        if column in table.class_names:
            declared = dict(enumerate(table.class_names[column]))
            values = [declared.get(value) for value in values]
        # macOS spells é in two code points, and other systems in one.
        names = [unicodedata.normalize("NFC", as_text(value).strip()) for value in values]
        found = cls(table, column, names, codes)
        for name in names:
            if not identity(name):
                filled(found.place(name), column, None)
            if SPREADSHEET_ERROR.fullmatch(name):
                raise FmflError(
                    f"{found.place(name)}: {column!r} is {name}, a spreadsheet's error. Fill it "
                    "in or remove the row."
                )
            if re.fullmatch(r"""\[(\s*(["'].*["']|[\d\s,.]*)\s*)]|\{".*}""", name, re.DOTALL):
                raise _several_labels(found.place(name), column)
        return found

    def place(self, name: str) -> str:
        """Where the name first stands."""
        return self.table.places([int(np.argmax(self.codes == self.names.index(name)))])[0]

    def numbers(self, vocabulary: Sequence[str]) -> Indices:
        places = {identity(name): number for number, name in enumerate(vocabulary)}
        places |= {name: number for number, name in enumerate(vocabulary)}
        numbers = [places.get(name, places.get(identity(name), -1)) for name in self.names]
        if -1 in numbers:
            name = self.names[numbers.index(-1)]
            raise FmflError(
                f"{self.place(name)}: the label {name!r} is not one of the federation's classes "
                f"({listed(vocabulary, most=20)})."
            )
        return np.array(numbers, np.int64)[self.codes]


def _several_labels(place: str, column: str) -> FmflError:
    return FmflError(
        f"{place}: {column!r} must hold one value a row. There is no task for multi-label data."
    )


def identity(name: str) -> str:
    """The name without what a program adds unasked: invisible marks, 1.0 for 1, TRUE for true."""
    if not name.isascii():
        name = "".join(c for c in name if unicodedata.category(c) != "Cf")
    name = " ".join(name.split())
    if SCIENTIFIC.fullmatch(name):
        name = str(float(name))
    if whole := WHOLE.fullmatch(name):
        return whole[1]
    return name.lower() if name.lower() in ("true", "false") else name


def vocabulary(
    columns: Sequence[Categories], what: str, notes: list[str], *, letters: bool = False
) -> tuple[str, ...]:
    """Sorted, with numbers by value, so that it does not depend on the order of rows or silos.

    With `letters`, or in a whole alphabet, `a` and `A` are two classes of handwriting.
    """
    spellings: dict[str, list[str]] = {}
    for name in sorted({name for column in columns for name in column.names}):
        spellings.setdefault(identity(name), []).append(name)
    merged = [names for names in spellings.values() if len(names) > 1]
    if merged:
        groups = [" = ".join(map(repr, names)) for names in merged]
        notes.append(f"These {what} are read as the same: {listed(groups)}.")
    chosen = spellings if merged else (names[0] for names in spellings.values())
    ordered = sorted(chosen, key=lambda name: (name.zfill(20) if name.isdigit() else name, name))

    alphabet = {name.casefold() for name in ordered if len(name) == 1 and name.isalpha()}
    letters = letters or len(alphabet) >= LETTERS_OF_AN_ALPHABET
    seen: dict[str, str] = {}
    for name in ordered:
        loose = unicodedata.normalize("NFKC", identity(name)).casefold().strip("'\"").rstrip(".")
        other = seen.setdefault(re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)", " ", loose), name)
        if other != name and not (letters and len(name) == len(other) == 1):
            first, second = (_place(columns, spellings[identity(n)][0]) for n in (other, name))
            raise FmflError(
                f"The {what} {other!r} and {name!r} differ only in case, spacing or punctuation "
                f"({first}; {second}). Spell them alike, or give them different names."
            )
    return tuple(ordered)


def _place(columns: Sequence[Categories], name: str) -> str:
    return next(column.place(name) for column in columns if name in column.names)


def require_classes(columns: Sequence[Categories], kind: str) -> None:
    """Refuse labels that are measurements, lists of labels or free text."""
    counts: Counter[str] = Counter()
    for column in columns:
        for name, count in zip(column.names, np.bincount(column.codes).tolist(), strict=True):
            counts[identity(name)] += count
    first, fix = columns[0], AS_CLASSES.format(kind)
    if first.column in first.table.class_names:
        return
    if _are_measurements(counts, plain(first.column)):
        raise FmflError(
            f"{first.table.name}: {first.column!r} holds {len(counts):,} different numbers "
            f"({listed(list(counts), most=3)}), and there is no task for regression. Group them "
            f"into classes. {fix}"
        )
    if combined := _combination(counts):
        where = next(c.place(n) for c in columns for n in c.names if identity(n) == combined)
        raise FmflError(
            f"{where}: {combined!r} looks like several labels, and there is no task for "
            f"multi-label data. Give each row one label. {fix}"
        )
    if len(counts) > max(4 * STEPS_OF_A_SCALE, 0.8 * counts.total()):
        raise FmflError(
            f"{first.table.name}: {first.column!r} has {len(counts):,} different values in "
            f"{counts.total():,} rows, too many to be classes. Set data.target_column, or "
            f"data.task=instruction-tuning if they are answers to write. {fix}"
        )


def _are_measurements(counts: Mapping[str, int], column: str) -> bool:
    numbers = [name for name in counts if NUMBER.fullmatch(name)]
    # A few of them may be NA or the like.
    if len(numbers) < max(3, 0.9 * len(counts)):
        return False
    if not all(WHOLE.fullmatch(name) for name in numbers):
        return len(numbers) > STEPS_OF_A_SCALE or 2 * len(counts) > sum(counts.values())
    counted_up = all(len(name) < 9 and -1 <= int(name) <= len(numbers) for name in numbers)
    named_as_classes = any(word in column for word in CLASS_COLUMNS)
    return len(numbers) > 2 * STEPS_OF_A_SCALE and not counted_up and not named_as_classes


def _combination(names: Iterable[str]) -> str | None:
    """Return a label whose parts all occur in other labels too, as `a|b` among `a` and `b`."""
    whole = set(names)
    parts = {name: set(re.split(r"\s*[|,;]\s*", name)) for name in sorted(whole)}
    uses = Counter(part for each in parts.values() for part in each)
    for name, each in parts.items():
        if len(each) > 1 and all(uses[part] > 1 for part in each):
            return name
    # Spaces and slashes are common inside one label, so they must join whole labels, and twice.
    words = {name: set(re.split(r"[\s/+&]+", name)) for name in parts}
    joined = [name for name, each in words.items() if len(each) > 1 and each <= whole]
    return joined[0] if len(joined) > 1 else None


def note_placeholders(classes: Sequence[str], notes: list[str]) -> None:
    """They stay classes, since `NA` may be North America."""
    suspects = [name for name in classes if MISSING.fullmatch(name)]
    suspects += ["-1"] * (len(classes) > 3 and "-1" in classes and "-2" not in classes)
    if suspects:
        notes.append(
            f"These are read as classes: {listed(list(map(repr, suspects)))}. If they mark a "
            "missing label, remove their rows."
        )


def require_no_total(part: Columns, labels: Categories) -> None:
    last = [len(part.table) - 1]
    [text], label = part.table.cells(part.input, last), labels.names[labels.codes[-1]]
    is_own_class = np.count_nonzero(labels.codes == labels.codes[-1]) == 1
    if isinstance(text, str) and TOTAL.fullmatch(text) and is_own_class and NUMBER.fullmatch(label):
        raise FmflError(f"{part.table.places(last)[0]} is a total, and no example. Remove it.")


def compare_tables(columns: Sequence[Categories], notes: list[str]) -> None:
    """Catch a file that names the same classes in its own way, such as 0 and 1 for two words."""
    held = [(column.table.name, set(map(identity, column.names))) for column in columns]
    uses = Counter(name for _, names in held for name in names)
    for source, names in held:
        others = uses.keys() - names
        if min(len(names), len(others)) < 2 or any(uses[name] > 1 for name in names):
            continue
        found = (
            f"The labels of {source} ({listed(sorted(names))}) occur nowhere else "
            f"({listed(sorted(others))})."
        )
        numeric = [{bool(WHOLE.fullmatch(name)) for name in side} for side in (names, others)]
        if numeric in ([{True}, {False}], [{False}, {True}]) and len(names) == len(others):
            raise FmflError(f"{found} Use either numbers or words for the classes everywhere.")
        if len(names) == len(others):
            notes.append(f"{found} If they mean the same, spell them alike.")
            return


def require_whole_rows(part: Columns, labels: Categories) -> None:
    """Refuse a text whose lines have labels of their own: a stray quote has swallowed rows."""
    table, names = part.table, set(labels.names)
    if not (delimiter := table.delimiter):
        return
    label_follows = table.columns.index(labels.column) > table.columns.index(part.input)
    texts = table.data.column(part.input)
    broken = pc.and_(pc.match_substring(texts, "\n"), pc.match_substring(texts, delimiter))
    for row in np.flatnonzero(broken.to_numpy()).tolist():
        lines = [line.split(delimiter) for line in texts[row].as_py().split("\n") if line]
        others = [c[1:] for c in lines[:-1]] if label_follows else [c[:-1] for c in lines[1:]]
        found = [names.intersection(cells) for cells in others]
        # One line that ends in a number proves nothing.
        if found and all(found) and (len(found) > 1 or not min(found[0]).isdigit()):
            raise FmflError(
                f"{table.places([row])[0]}: a quote joins {len(lines)} lines that each have a "
                'label. Remove it, or put the text in quotes and write its own as "".'
            )
