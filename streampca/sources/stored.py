"""Sources that read their own arrays, from files or from memory."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ..formats.labels import Labels, numbered
from ..kernels.blocks import Block, Blocks
from ..kernels.workspace import Workspace
from ..storage.arrays import ReadCounts, Session
from ..storage.memory import MemoryArray
from ..storage.parts import DensePart, Limits, Part
from .combining.beside import members_of
from .combining.narrowing import narrowed
from .combining.reindexed import ReindexedPart
from .decoded import DecodedPart
from .source import Inputs, Source, Span

# The dtypes that need no decoding, and the relative spacing of their values.
PLAIN_ROUNDING = {np.dtype(code): float(np.finfo(code).eps) for code in "efd"}
PLAIN_ROUNDING |= dict.fromkeys(map(np.dtype, np.typecodes["AllInteger"]), 0.0)


@dataclass(eq=False, repr=False)
class StoredSource(Source):
    """One or more parts, one after another."""

    read_columns: np.ndarray | None = (
        None  # those that `blocks` gives, in a source that was narrowed
    )

    def __post_init__(self) -> None:
        parts, more = self.parts, len(self.parts) - 1
        self.name = parts[0].name + (f" and {more} more" if more else "")
        dtypes = {part.dtype for part in parts}
        self.dtype, self.sparse = np.result_type(*dtypes), all(part.sparse for part in parts)
        spacings = (float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind == "f")
        self.rounding = max([self.epsilon, *spacings])
        layers = (layer for part in parts for layer in part.layers())
        self.encodings = [p.encoding for p in layers if isinstance(p, DecodedPart) and p.encoding]
        self.stored_rows = self.offsets[-1]
        self.stored_values = sum(part.stored_values for part in parts)
        costs = (math.prod(a.shape) * a.dtype.itemsize * a.seconds_per_byte for a in self.arrays)
        self.seconds_per_pass = sum(costs)
        self.band_rows = max(part.edges.step for part in parts)

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(part.shape[0] for part in self.parts)]

    def transposed(self) -> Source:
        members = members_of(self.parts[0])
        turned = [member.transposed(self.chosen) for member in members]
        labels = [Labels(part.shape[:1], ("",)) for part in turned]
        source = StoredSource(turned, labels, self.sample_labels[0], epsilon=self.epsilon)
        if source.stored_rows == self.shape[1]:
            return source.changed(sample_labels=[self.features]) if len(turned) == 1 else source
        # A decoded part has every stored column as a row.
        own = (m.columns if isinstance(m, DecodedPart) else None for m in members)
        spans = itertools.pairwise(source.offsets)
        rows = [np.arange(*s) if c is None else s[0] + c for c, s in zip(own, spans, strict=True)]
        return source.with_rows(np.concatenate(rows))

    def narrowed(self, columns: np.ndarray) -> Source | None:
        spares = not self.in_memory and any(narrowed(p, columns) for p in self._distinct_parts)
        return self.changed(read_columns=columns) if spares else None

    def fingerprint(self) -> Iterator[object]:
        yield self.shape, self.feature_shape, self.chosen
        for part in self.parts:
            yield part.orientation
            for layer in part.layers():
                yield from layer.arrangement()
            for array in part.arrays:
                yield from array.fingerprint()
        yield from (encoding.marks for encoding in self.encodings if encoding.given)

    @property
    def extent(self) -> Span:
        if self.chosen is None:
            return 0, self.stored_rows
        if not len(self.chosen):
            return 0, 0
        return self.floor(int(self.chosen[0])), int(self.chosen[-1]) + 1

    def floor(self, unit: int) -> int:
        at = bisect_right(self.offsets, unit) - 1
        if at == len(self.parts):
            return unit
        return self.offsets[at] + self.parts[at].edges.floor(unit - self.offsets[at])

    def read_bytes(self, limits: Limits, threads: int) -> int:
        return max(part.read_bytes(limits, threads) for part in self._distinct_parts)

    @cached_property
    def _distinct_parts(self) -> list[Part]:
        kinds = {
            (p.shape, p.dtype, p.edges.step, p.stored_values, type(p.arrays[0])): p
            for p in self.parts
        }
        return list(kinds.values())

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: ReadCounts, inputs: Inputs = ()
    ) -> Blocks:
        touched = range(bisect_right(self.offsets, span[0]) - 1, bisect_left(self.offsets, span[1]))
        for at in touched:
            part, offset = self.parts[at], self.offsets[at]
            start, stop = max(span[0] - offset, 0), min(span[1] - offset, part.shape[0])

            def wanted(first: int, last: int, offset: int = offset) -> int:
                return self.position(offset + last) - self.position(offset + first)

            if (columns := self.read_columns) is not None:
                part = narrowed(part, columns) or ReindexedPart(part, None, columns)
            # Before, in case this process cannot see the files; after, in case they changed.
            part.arrays[0].verify()
            with Session(space, tally) as session:
                for first, data in part.blocks(start, stop, limits, session, wanted):
                    if len(block := self.in_use(data, part.name, first, offset)):
                        block.columns = columns
                        yield block
            for array in part.arrays:
                array.verify()


@lru_cache
def _unnamed(size: int, axis: int) -> Labels:
    return Labels((size,), (numbered(axis),))


class MatrixSource(StoredSource):
    """A NumPy matrix. It leaves until needed what a small call would spend most of its time on."""

    in_memory, sparse, portable, remote = True, False, False, False
    band_rows, seconds_per_pass = 1, 0.0

    def __init__(self, values: np.ndarray, name: str) -> None:
        self.values, self.features = values, _unnamed(values.shape[1], 1)
        self.name, self.dtype, self.rounding = name, values.dtype, PLAIN_ROUNDING[values.dtype]
        self.stored_rows, self.stored_values = len(values), values.size
        self.encodings = []

    @cached_property
    def parts(self) -> Sequence[Part]:  # type: ignore[override]
        return [DensePart(MemoryArray(self.values, self.name), (0,), (1,))]

    @cached_property
    def sample_labels(self) -> Sequence[Labels]:  # type: ignore[override]
        return [_unnamed(self.stored_rows, 0)]

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: ReadCounts, inputs: Inputs = ()
    ) -> Blocks:
        if self.chosen is not None or limits.block_rows < self.stored_rows or span != self.extent:
            yield from super().blocks(span, limits, space, tally)
            return
        tally.values += self.stored_values
        yield Block(self.values, self.name, range(self.stored_rows))
