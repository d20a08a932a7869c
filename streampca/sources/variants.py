"""Finding a model's variants in another cohort, and the people of PLINK's lists."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..errors import DataError, listing
from ..formats.genotypes.arrays import FAMILY, PEOPLE, VARIANT_LABELS
from ..formats.labels import Labels
from .alignment import positions

Array = np.ndarray

UNKNOWN = ("0", ".")  # the name of a variant that has none, and an allele that nobody carries


class Variant(NamedTuple):
    name: str
    chromosome: str
    position: int
    counted: str
    other: str

    @property
    def place(self) -> tuple[str, int]:
        return self.chromosome.removeprefix("chr"), self.position

    def __str__(self) -> str:
        name = f"{self.chromosome}:{self.position}" if self.name in UNKNOWN else self.name
        return f"{name} ({self.other}/{self.counted})"


class Match(NamedTuple):
    """For each variant, its column in the query or -1, and whether its alleles are swapped."""

    columns: Array
    flipped: Array
    lacking: str  # for a message: the variants at -1, by cause


def are_variants(labels: Labels) -> bool:
    return bool(labels.coords) and all(map(labels.coordinate, VARIANT_LABELS))


def _columns(labels: Labels) -> list[Array]:
    return [each.load() for each in map(labels.coordinate, VARIANT_LABELS) if each]


def _is_flipped(own: Variant, counted: str, other: str) -> bool | None:
    """None if the alleles are not the variant's. Strands are not guessed at."""
    if (counted, other) == (own.counted, own.other):
        return False
    for flipped, pair in enumerate([(counted, other), (other, counted)]):
        alleles = zip((own.counted, own.other), pair, strict=True)
        same = [a.upper() == b.upper() for a, b in alleles if a not in UNKNOWN and b not in UNKNOWN]
        if same and all(same):
            return bool(flipped)
    return None


def match(model: Labels, query: Labels, needed: Array | None = None) -> Match:
    """Variants go by name, since positions differ between genome builds, and by position where the
    query lacks the name or repeats it. `needed` picks among the model's."""
    own, theirs = _columns(model), _columns(query)
    needed = np.arange(model.size) if needed is None else needed
    flipped = np.zeros(len(needed), bool)
    if all(map(np.array_equal, own, theirs, strict=True)):
        return Match(needed, flipped, "")
    names, places = defaultdict(list), defaultdict(list)
    for column, variant in enumerate(map(Variant, *theirs, strict=True)):
        names[variant.name].append(column)
        places[variant.place].append(column)
    columns, taken = np.full(len(needed), -1), np.zeros(query.size, bool)
    causes = defaultdict(list)
    for at, variant in enumerate(map(Variant, *(each[needed] for each in own), strict=True)):
        named = [] if variant.name in UNKNOWN else names.get(variant.name, [])
        placed = places.get(variant.place, []) if variant.position > 0 else []
        flips = {c: _is_flipped(variant, theirs[3][c], theirs[4][c]) for c in named or placed}
        fitting = [column for column, flip in flips.items() if flip is not None]
        fitting = fitting if len(fitting) < 2 else [c for c in fitting if c in placed] or fitting
        if len(fitting) == 1 and not taken[column := fitting[0]]:
            columns[at], flipped[at], taken[column] = column, flips[column], True
        else:
            cause = "repeated" if fitting else "with other alleles" if flips else "absent"
            causes[cause].append(variant)
    lacking = (f"{len(some):,} {cause}: {listing(some, 5)}" for cause, some in causes.items())
    return Match(columns, flipped, "; ".join(lacking))


def matched(model: Labels, query: Labels, needed: Array | None, name: str, lenient: bool) -> Match:
    """An error unless all are found, or, if `lenient`, at least one."""
    found = match(model, query, needed)
    absent = np.count_nonzero(found.columns < 0)
    if absent > lenient * (len(found.columns) - 1):
        some = absent < len(found.columns)
        remedy = (
            'Pass absent="mean" to' if some else "Check names and genome builds; absent= cannot"
        )
        raise DataError(
            f"{name} lacks {absent:,} of the model's {len(found.columns):,} variants "
            f"({found.lacking}). {remedy} do without them"
        )
    return found


def listed_people(choice: object, people: Labels, name: str) -> Array | None:
    """Where the people are, if `choice` is lines that begin "FID IID", as in PLINK's --keep."""
    lines = choice if isinstance(choice, list | tuple) else ()
    if not lines or not all(isinstance(line, str) and len(line.split()) > 1 for line in lines):
        return None
    own = [each.load() for each in map(people.coordinate, (FAMILY, PEOPLE)) if each]
    if not own or lines[0] in set(own[-1]):  # VCF's names may have spaces
        return None
    wanted = np.array([line.split()[:2] for line in lines], object).T
    return positions(own, list(wanted[-len(own) :]), name, "samples")
