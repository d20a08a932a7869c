"""Parts that hold different features of the same samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...errors import UnsupportedDataError
from ...kernels.blocks import Matrix, side_by_side, to_dense
from ...kernels.workspace import Workspace
from ...storage.arrays import Session
from ...storage.parts import Edges, Limits, Part, Rows, Wanted


@dataclass(frozen=True, eq=False)
class BesidePart(Part):
    """Its `members` are read in step. It is sparse if all of them are."""

    members: Sequence[Part]

    def __post_init__(self) -> None:
        first, *others = self.members
        vars(self).update(
            name=first.name + (f" and {len(others)} beside it" if others else ""),
            shape=(first.shape[0], sum(member.shape[1] for member in self.members)),
            dtype=np.result_type(*(member.dtype for member in self.members)),
            sparse=all(member.sparse for member in self.members),
        )

    @property
    def inner(self) -> Sequence[Part]:
        return self.members

    def arrangement(self) -> Iterator[object]:
        yield from ((member.shape, member.orientation) for member in self.members)

    @cached_property
    def edges(self) -> Edges:
        return max((member.edges for member in self.members), key=lambda edges: edges.step)

    def transposed(self, chosen: Rows | None = None) -> Part:
        raise UnsupportedDataError(f"{self.name} transposes to several parts, not to one")

    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        streams = []
        for member in self.members:  # each with buffers of its own
            space = Workspace(session.space.threads, session.space.compiled)
            own = session.enter_context(Session(space, session.tally))
            streams.append(member.blocks(start, stop, limits, own, wanted))
        held: list[tuple[range, Matrix]] = [(range(start, start), None)] * len(streams)
        while True:
            ended = False
            for at, stream in enumerate(streams):
                while held[at][0].stop <= start:
                    if not (block := next(stream, None)):
                        ended = True
                        break
                    held[at] = range(block[0], block[0] + block[1].shape[0]), block[1]
            if ended:
                return
            # Rows that one member has skipped are not in use.
            start, end = max(start, *(r.start for r, _ in held)), min(r.stop for r, _ in held)
            if start < end:
                pieces = [data[start - rows.start : end - rows.start] for rows, data in held]
                yield start, side_by_side(pieces if self.sparse else list(map(to_dense, pieces)))
                start = end

    def read_bytes(self, limits: Limits, threads: int) -> int:
        row_bytes = 3 * self.shape[1] * self.dtype.itemsize
        if any(member.sparse for member in self.members):
            entries = 1 + self.stored_values // max(1, self.shape[0])
            row_bytes = 60 * entries if self.sparse else 24 * self.shape[1]
        held = sum(member.read_bytes(limits, threads) for member in self.members)
        return held + min(limits.block_rows, self.shape[0]) * row_bytes

    def written_rows(self) -> np.ndarray | None:
        masks = [mask for member in self.members if (mask := member.written_rows()) is not None]
        return np.logical_and.reduce(masks) if masks else None


def members_of(part: Part) -> Sequence[Part]:
    return part.members if isinstance(part, BesidePart) else [part]
