"""A stored part as its format means it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..formats.encoding import Encoding
from ..kernels.blocks import Matrix, take_columns
from ..storage.arrays import Session
from ..storage.parts import Edges, Limits, Part, Rows, Wanted


@dataclass(frozen=True, eq=False)
class DecodedPart(Part):
    """The `columns` of a part, or all of them, with its `encoding` undone."""

    stored: Part
    encoding: Encoding | None = None
    columns: np.ndarray | None = None

    def __post_init__(self) -> None:
        rows, width = self.stored.shape
        vars(self).update(
            name=self.stored.name,
            shape=(rows, width if self.columns is None else len(self.columns)),
            dtype=self.encoding.dtype if self.encoding else self.stored.dtype,
            sparse=self.stored.sparse,
        )

    @property
    def inner(self) -> Sequence[Part]:
        return [self.stored]

    @property
    def edges(self) -> Edges:
        return self.stored.edges

    def transposed(self, chosen: Rows | None = None) -> Part:
        """With every stored column as a row."""
        return replace(self, stored=self.stored.transposed(chosen), columns=None)

    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        for first, data in self.stored.blocks(start, stop, limits, session, wanted):
            data = data if self.columns is None else take_columns(data, self.columns)
            yield first, self.encoding.decode(data) if self.encoding else data

    def read_bytes(self, limits: Limits, threads: int) -> int:
        rows = min(limits.block_rows, limits.band_rows, self.shape[0])
        values = rows * self.stored_values // max(1, self.shape[0])
        return self.stored.read_bytes(limits, threads) + 18 * values

    def written_rows(self) -> np.ndarray | None:
        return self.stored.written_rows()
