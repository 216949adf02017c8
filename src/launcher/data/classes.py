"""From the labels that rows have to a classifier's classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from launcher.data.parsing.fields import normal, quoted
from launcher.errors import Refusal

_MOST_CLASSES = 10_000
_FEW = 20  # up to this many labels are classes whatever they look like, as half-star ratings are
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
_LIST_THEM = "Check data.label_field. If these are the classes, list them in classify.labels."


def _meaning(label: str) -> str:
    """What the spellings of one label have in common."""
    return label if _is_number(label) else normal(unicodedata.normalize("NFC", label).casefold())


def _is_number(label: str) -> bool:
    return label.removeprefix("-").isdecimal()


def are_scores(labels: Collection[str]) -> bool:
    """Whether they are too many different numbers to be classes."""
    return len(labels) > _FEW and sum(bool(_FRACTION.fullmatch(label)) for label in labels) > _FEW // 2


def _classes_of(counts: Counter[str]) -> tuple[str, ...]:
    """Each goes by its commonest spelling."""
    spellings = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings[_meaning(label)].append(label)
    names = [each[0] for each in spellings.values()]
    if len(names) > max(_FEW, counts.total() // 2):
        raise Refusal(
            f"{counts.total():,} rows have {len(names):,} different labels, such as {quoted(names[:4])}, "
            "so most classes would have a single example.",
            _LIST_THEM,
        )
    return tuple(sorted(names, key=int) if all(map(_is_number, names)) else sorted(names, key=_meaning))


def number_classes(
    trained: Counter[str], evaluated: Iterable[str], listed: Sequence[str], of_data_set: Sequence[str]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes in order, and the number of each label. The recipe's `listed` go before the data set's own."""
    names = tuple(listed or of_data_set) or _classes_of(trained)
    if not 2 <= len(names) <= _MOST_CLASSES or len(set(names)) < len(names):
        raise Refusal(
            f"classification needs 2 to {_MOST_CLASSES:,} different classes, and has {len(names):,}: {quoted(names)}.",
            "Check data.label_field, or list them in classify.labels.",
        )
    exact = {name: index for index, name in enumerate(names)}
    meanings = Counter(map(_meaning, names))
    by_meaning = {_meaning(name): index for name, index in exact.items() if meanings[_meaning(name)] == 1}
    # Labels that are not the classes' names may be their places: as numbers, or by the data set's own names.
    by_place: dict[str, int] = {}
    if all(map(_is_number, trained)) and not trained.keys() <= exact.keys():
        exact, by_meaning, by_place = {}, {}, {str(index): index for index in range(len(names))}
    elif len(of_data_set) == len(names) and not by_meaning.keys() & set(map(_meaning, of_data_set)):
        by_place = {name: index for index, name in enumerate(of_data_set)}
    numbers, unknown = {}, []
    for label in sorted({*trained, *evaluated}):
        number = exact.get(label, by_meaning.get(_meaning(label), by_place.get(label)))
        if number is None:
            unknown.append(label)
        else:
            numbers[label] = number
    if unknown:
        raise Refusal(
            f"the data has the labels {quoted(unknown)}, and the classes are {quoted(names)}.",
            "Mend those rows, or list every class in classify.labels.",
        )
    return names, numbers


def merged_spellings(numbers: dict[str, int]) -> list[list[str]]:
    """The labels that stand for the same class."""
    labels = defaultdict(list)
    for label, number in numbers.items():
        labels[number].append(label)
    return [each for each in labels.values() if len(each) > 1]
