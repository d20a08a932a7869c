"""Scores as PLINK 2 writes them: .eigenvec, with each component at unit length, and .eigenval."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

import numpy as np

from ..errors import DataError, OptionError
from ..formats.genotypes.arrays import FAMILY
from ..formats.labels import concatenated
from ..sources.selections import as_array
from ..storage.atomic import replacing
from .sinks import Array, Sink, Target


@dataclass(eq=False)
class _Table(Sink):
    file: TextIO
    ids: list[Array]
    factors: Array

    def write(self, position: int, values: Array) -> None:
        numbers = "\t%.9g" * len(self.factors) + "\n"
        for at, row in enumerate(values * self.factors, position):
            text = (numbers % tuple(row)).replace("nan", "NA")
            self.file.write("\t".join(each[at] for each in self.ids) + text)


def _ids(target: Target) -> dict[str, Array]:
    labels = concatenated(target.samples).at(as_array(target.rows))
    if (names := labels.names) is None:
        raise OptionError(
            f"{target.path.name} needs the samples' names, and the data has none; write .npy"
        )
    family = labels.coordinate(FAMILY)
    ids = {"FID": family.load().astype(str), "IID": names} if family else {"IID": names}
    for name in (name for column in ids.values() for name in column):
        if name.split() != [name] or name.startswith("#"):
            raise DataError(
                f"PLINK cannot read the name {name!r} in {target.path.name}, since it is empty, "
                "has a space or begins with #; rename the sample, or write .npy"
            )
    return ids


@contextmanager
def eigenvec(target: Target) -> Iterator[Sink]:
    """Another cohort's scores are divided by the same lengths, so the two can be compared."""
    model = target.model
    if model is None or target.name != "scores":
        raise OptionError(f"{target.path.name} can hold only the scores of transform; write .npy")
    ids, lengths = _ids(target), model.singular_values * model.whitening
    with open(target.draft, "w", encoding="utf-8", newline="\n") as file:
        names = [*ids, *(f"PC{number}" for number in range(1, len(lengths) + 1))]
        file.write("#" + "\t".join(names) + "\n")
        yield _Table(file, list(ids.values()), 1 / np.where(lengths > 0, lengths, np.inf))
    with replacing(target.path.with_suffix(".eigenval")) as draft:
        np.savetxt(draft, model.singular_values**2 / model.feature_mask.sum(), "%.9g")
