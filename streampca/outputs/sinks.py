"""What takes rows of results, and what a kind of output file must offer."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol, Self

import numpy as np

from ..formats.labels import Labels
from ..model.results import Model
from ..storage.parts import Rows
from .layout import Description, Layout

Array = np.ndarray

CHUNK_BYTES = 2**21


class Sink(ABC):
    """Takes rows at their positions. Writing the same rows twice, as a retry does, is harmless."""

    parallel = False  # whether worker processes may write to it

    @abstractmethod
    def write(self, position: int, values: Array) -> None: ...

    def fork(self) -> Self:
        """A sink for one task, to be merged back."""
        return self

    def merge(self, other: Self) -> None:  # noqa: B027
        pass


@dataclass(eq=False)
class MemorySink(Sink):
    values: Array
    order: Array | None = None  # the row that each position goes to

    def write(self, position: int, values: Array) -> None:
        rows = slice(position, position + len(values))
        self.values[rows if self.order is None else self.order[rows]] = values


@dataclass(eq=False)
class BufferSink(Sink):
    """Holds rows, for a worker to send them to the one process that writes."""

    dtype: np.dtype
    held: list[tuple[int, Array]] = field(default_factory=list)

    def write(self, position: int, values: Array) -> None:
        self.held.append((position, values.astype(self.dtype)))

    def fork(self) -> Self:
        return type(self)(self.dtype)

    def merge(self, other: Self) -> None:
        self.held += other.held


@dataclass(eq=False)
class FlatSink(Sink):
    path: Path
    offset: int
    dtype: np.dtype

    def write(self, position: int, values: Array) -> None:
        values = np.ascontiguousarray(values, self.dtype)
        with open(self.path, "r+b") as file:
            file.seek(self.offset + position * values[0].nbytes)
            file.write(values.data)


@dataclass(eq=False)
class Spool(Sink):
    """Rows that wait in a file. Positions count from the row `first`."""

    file: IO[bytes]
    first: int
    order: Array | None  # the row that each position goes to
    dtype: np.dtype = np.dtype(np.float64)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, position: int, values: Array) -> None:
        values = np.ascontiguousarray(values, self.dtype)
        runs = [(position, values)]
        if self.order is not None:
            rows = self.order[position : position + len(values)].tolist()
            runs = list(zip(rows, values, strict=True))
        with self.lock:
            for row, run in runs:
                self.file.seek((self.first + row) * values[0].nbytes)
                self.file.write(run.data)


@dataclass(frozen=True, eq=False)
class Target:
    """An array of results, and where it goes. The `draft` becomes `path` once it is whole."""

    draft: Path
    path: Path
    name: str  # "scores", "error", "data" or "prediction"
    shape: tuple[int, ...]
    dtype: np.dtype
    samples: Sequence[Labels]  # of the input's parts or batches, end to end
    rows: Rows  # which of those samples each row stands for
    features: Labels  # of the input
    model: Model | None
    description: Description

    @property
    def layout(self) -> Layout:
        """The array with the axes and coordinates of its samples and its columns."""
        return Layout(self.description, self.samples, self.rows)


class Writer(Protocol):
    """A kind of output file."""

    @property
    def in_order(self) -> bool:
        """Whether its sink needs the rows in order, from one thread."""

    @property
    def beside(self) -> tuple[str, ...]:
        """The suffixes of other files that it writes."""

    def open(self, target: Target) -> AbstractContextManager[Sink]:
        """Begin the draft, and finish it on leaving."""


@dataclass(frozen=True)
class FileWriter:
    begin: Callable[[Target], AbstractContextManager[Sink]]
    in_order: bool = False
    beside: tuple[str, ...] = ()

    def open(self, target: Target) -> AbstractContextManager[Sink]:
        return self.begin(target)
