"""What the genotype formats share: calls that stay packed along the storage, and their labels."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ...errors import DataError, ReadError
from ...kernels.blocks import Matrix
from ...kernels.calls import EXPANDED_BYTES, Calls
from ...kernels.dense import row_slices
from ...storage.arrays import Box, Session, StoredArray, regular_grid
from ...storage.parts import DensePart, Limits, Part, Rows, Wanted
from ..labels import Coordinate
from ..variable import Variable

Array = np.ndarray

PEOPLE, VARIANTS = "sample", "variant"
FAMILY = "family"
VARIANT_LABELS = (VARIANTS, "chromosome", "position", "counted_allele", "other_allele")
LABEL_BYTES = 300  # of a person's or a variant's labels, while they are parsed
BAND_PEOPLE = 2048  # that a pass by rows reads together, in one short run for each variant


class CallArray(StoredArray):
    """People × variants, stored variant by variant."""

    dtype = np.dtype(np.float32)
    seconds_per_byte = 1e-11

    def __init__(self, name: str, people: int, variants: int) -> None:
        self.name, self.shape = name, (people, variants)
        self.grid = regular_grid(self.shape, (min(people, BAND_PEOPLE), 1))
        self.index_bytes = LABEL_BYTES * (people + variants)

    @abstractmethod
    def calls(self, people: slice, variants: slice, session: Session) -> Calls:
        """`people` begins at a multiple of four."""

    def packed_bytes(self, people: int, variants: int, threads: int) -> int:
        """The most memory that `calls` takes, while its last result is still held."""
        return variants * (people + 128)

    def read(self, box: Box, session: Session) -> Array:
        skipped = box[0].start % 4
        calls = self.calls(slice(box[0].start - skipped, box[0].stop), box[1], session)
        return calls.toarray()[:, skipped:].T

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        return self.packed_bytes(size[0], size[1], threads) + EXPANDED_BYTES * size[0] * size[1]


@dataclass(frozen=True, eq=False)
class CallPart(DensePart):
    """Holds a band packed. Once transposed it hands on `Calls`, and otherwise dense blocks."""

    array: CallArray
    packed: bool = False

    @property
    def _by_people(self) -> bool:
        """False with other sample axes, or once a part of the array has taken its place."""
        return self.row_axes == (0,) and isinstance(self.array, CallArray)

    def transposed(self, chosen: Rows | None = None) -> Part:
        turned = cast(CallPart, super().transposed(chosen))
        return replace(turned, packed=self._by_people)

    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        if not (self.packed or self._by_people):
            yield from super().blocks(start, stop, limits, session, wanted)
            return
        everyone, variants = self.array.everything
        for first, last in self.edges.bands(start, stop, limits.band_rows):
            if not wanted(first, last):
                continue
            counted = session.tally.values + (last - first) * self.shape[1]
            skipped = 0 if self.packed else first % 4
            band = slice(first - skipped, last)
            box = (everyone, band) if self.packed else (band, variants)
            absent = session.tally.absent_chunks
            calls, session.tally.values = self.array.calls(box[0], box[1], session), counted
            if session.tally.absent_chunks > absent and self.guarded_axes is not None:
                self._refuse_unwritten(box, self.guarded_axes, session, wanted)
            for piece in row_slices(last - first, limits.block_rows):
                if self.packed:
                    yield first + piece.start, calls[piece]
                else:
                    lead = (skipped + piece.start) % 4
                    values = calls.toarray(skipped + piece.start - lead, skipped + piece.stop)
                    yield first + piece.start, values[:, lead:].T

    def read_bytes(self, limits: Limits, threads: int) -> int:
        rows, width = min(limits.band_rows, self.shape[0]), self.shape[1]
        if self.packed:
            return self.array.packed_bytes(width, rows, threads)
        if not self._by_people:
            return super().read_bytes(limits, threads)
        expanded = EXPANDED_BYTES * (min(limits.block_rows, rows) + 4) * width
        return self.array.packed_bytes(rows, width, threads) + expanded


def positions(text: Array, name: str) -> Array:
    try:
        return text.astype(np.int64)
    except (ValueError, OverflowError) as error:
        raise ReadError(f"{name} has a position that is not a whole number: {error}") from None


def genotypes(
    values: StoredArray, people: Array, families: Array | None, variants: Sequence[Array]
) -> Variable:
    """`variants` has an array for each of `VARIANT_LABELS`."""
    if not len(people):
        raise DataError(f"{values.name} has no people")
    coords = [Coordinate(PEOPLE, (PEOPLE,), people)]
    coords += [] if families is None else [Coordinate(FAMILY, (PEOPLE,), families)]
    labels = zip(VARIANT_LABELS, variants, strict=True)
    coords += [Coordinate(name, (VARIANTS,), each) for name, each in labels]
    return Variable(values, (PEOPLE, VARIANTS), (0,), coords)
