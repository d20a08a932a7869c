"""The gate in front of a summary: missing values, weights of zero, and small blocks.

Gaps are settled in one pass and in any order. A feature without values is passed on as zeros, so
every summary keeps its width, and the model masks it afterwards.
"""

import copy
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..errors import GapError
from ..kernels import blocks, dense
from ..kernels.blocks import Block, Matrix
from ..kernels.workspace import Array, Workspace
from .least_squares import LeastSquares
from .moments import Variances, unset

SPARSE_BATCH_ROWS = 64


def gap_error(where: str) -> GapError:
    return GapError(
        f"{where} is missing (NaN or masked), though other samples have that feature. "
        'Set missing="mean", "drop_samples" or "drop_features"'
    )


def weighted_rows(block: Block) -> Block:
    return block if block.weights is None or block.weights.all() else block.take(block.weights > 0)


@dataclass(eq=False)
class Accumulator:
    """`present` marks the features seen with a value; `ragged`, those that also had gaps.

    With a `fit`, the summary is of its residuals. `totals`, unless None, are the columns' sums of
    counts whose rows have been divided by the roots of their own sums.
    """

    summary: Variances
    missing: str = "error"
    present: Array = field(default_factory=unset)
    ragged: Array = field(default_factory=unset)
    rows: int = 0
    empty_rows: int = 0
    dropped_rows: int = 0
    fit: LeastSquares | None = None
    totals: Array | None = None

    def __post_init__(self) -> None:
        self._first = "the model's earlier data"  # a row that has exactly the `present` features
        self._columns: Array | None = None
        self._held, self._held_weights, self._count = unset(), unset(), 0
        self._capacity, self._complete, self._borrowed = 0, False, False

    def draft(self) -> Accumulator:
        """A copy to add rows to, while this one stays as it is. Only one may be in use at a time.

        Most small batches are only collected, below the rows that this one counts, so the summary
        is copied when it first changes.
        """
        draft = object.__new__(Accumulator)
        draft.__dict__ = self.__dict__.copy()
        draft._borrowed, draft.fit = True, self.fit and self.fit.copy()
        return draft

    def _own_summary(self) -> Variances:
        if self._borrowed:
            self.summary, self._borrowed = self.summary.draft(), False
        return self.summary

    def scale_weights(self, factor: float) -> None:
        self.summary.scale_weights(factor)
        self.totals = None if self.totals is None else self.totals * factor
        if self.fit and factor:
            self.fit.scale_weights(factor)
        elif self.fit:
            self.fit = LeastSquares(self.fit.levels)

    def _add_totals(self, totals: Array) -> None:
        if self.totals is not None and len(totals):
            self.totals = self.totals + totals if len(self.totals) else totals

    @property
    def used(self) -> Array:
        return self.present & ~self.ragged

    def _reconcile(self, seen: Array, place: str) -> bool:
        """Meet rows that have exactly the features `seen`. Returns whether they are to be kept."""
        if not len(self.present):
            self.present, self.ragged, self._first = seen.copy(), np.zeros(len(seen), bool), place
        lost, gained = self.present & ~seen, seen & ~self.present
        if self.missing == "drop_features":
            self._drop(lost | gained)
        elif self.missing == "drop_samples":
            if gained.any():  # every row so far lacked a feature that does exist
                self._own_summary().finish(Workspace())
                self.scale_weights(0)
                self._held = self._held_weights = unset()
                self.dropped_rows, self.rows, self._count = self.dropped_rows + self.rows, 0, 0
        elif lost.any() or gained.any():
            column = int(np.argmax(lost if lost.any() else gained))
            feature = column if self._columns is None else self._columns[column]
            raise gap_error(f"{place if lost.any() else self._first}, feature {feature}")
        self.present = self.present | seen
        self._complete = bool(self.used.all())
        return self.missing != "drop_samples" or not lost.any()

    def _drop(self, features: Array) -> None:
        if (features & ~self.ragged).any():
            self.ragged = self.ragged | features
            self._own_summary().ignore(self.ragged)

    def update(self, block: Block, space: Workspace) -> None:
        """Rows are added as they are checked, so an error leaves this accumulator unusable."""
        plain = self._complete and not block.sides and self.totals is None
        if plain and 0 < self._capacity <= len(block):
            taken = self._own_summary().take_finite(block.data, space)
            self.rows += taken
            if taken == len(block):
                return
            block = block.take(slice(taken, None)) if taken else block
        self._columns, block = block.columns, block.with_data(blocks.widened(block.data, space))
        if blocks.all_finite(block.data):
            if not self._complete:
                self._reconcile(np.ones(block.data.shape[1], bool), block.place(0))
            self._admit(block, space)
        else:
            for piece in block.dense_pieces():
                self._update_with_gaps(piece, space)

    def _update_with_gaps(self, block: Block, space: Workspace) -> None:
        gaps = block.gaps()
        if dense.rows_are_alike(gaps) and not gaps[0].all():  # as under a land mask
            seen, empty = ~gaps[0], 0
            if not self._reconcile(seen, block.place(0)):
                self.dropped_rows += len(block)
                return
        else:
            filled = ~gaps.all(axis=1)
            empty = len(block) - int(filled.sum())
            if empty == len(block):
                self.empty_rows += empty
                return
            if empty:
                block, gaps = block.take(filled), gaps[filled]
            block, seen = self._settle_scattered(block, gaps)
        self._admit(block.with_data(dense.only_columns(block.data, seen & self.used, space)), space)
        self.empty_rows += empty

    def _settle_scattered(self, block: Block, gaps: Array) -> tuple[Block, Array]:
        """The rows to keep, of a block that has no empty one, and the features that it has."""
        seen = ~np.asarray(gaps.all(axis=0))
        uneven = seen & gaps.any(axis=0)
        if uneven.any() and self.missing not in ("drop_samples", "drop_features"):
            raise gap_error(block.place(*blocks.find(gaps, gaps & uneven)))
        admitted = self._reconcile(seen, block.place(0))
        if self.missing != "drop_samples":
            self._drop(uneven)
            return block, seen
        kept = admitted & ~np.asarray(gaps[:, uneven].any(axis=1))
        self.dropped_rows += len(block) - int(kept.sum())
        return block.take(kept), seen

    def _admit(self, block: Block, space: Workspace) -> None:
        self.rows += len(block)
        block = weighted_rows(block)
        if self.totals is not None and len(block):
            roots = np.asarray(block.data.sum(axis=1)).ravel()
            self._add_totals(
                (roots * dense.weights_or_ones(block.weights, len(block))) @ block.data
            )
        if self.fit:
            for piece in block.dense_pieces() if len(block) else ():
                residuals, between = self.fit.update(piece, space)
                self._own_summary().update(residuals, piece.weights, space)
                self.summary.add_spread(between, space)
        elif len(block) >= max(1, self._least_unheld(block.data)):
            self._own_summary().update(block.data, block.weights, space)
        elif len(block):
            self._hold(block.data, block.weights, space)

    def _least_unheld(self, data: Matrix) -> int:
        """Blocks with fewer rows are collected. That fills in sparse ones, so they go sooner."""
        # Kept, since finding it is a real part of a small call.
        self._capacity = self._capacity or self.summary.batch_rows(data.shape[1])
        return self._capacity if blocks.is_dense(data) else min(self._capacity, SPARSE_BATCH_ROWS)

    def _hold(self, data: Matrix, weights: Array | None, space: Workspace) -> None:
        capacity = self._capacity
        if not len(self._held):
            self._held = np.empty((capacity, data.shape[1]))
        if weights is not None and not len(self._held_weights):
            self._held_weights = np.ones(capacity)
        start, stop = self._count, self._count + data.shape[0]
        if stop > capacity:
            for rows in (slice(capacity - start), slice(capacity - start, None)):
                self._hold(data[rows], None if weights is None else weights[rows], space)
            return
        self._held[start:stop], self._count = blocks.to_dense(data), stop
        if len(self._held_weights):
            self._held_weights[start:stop] = 1 if weights is None else weights
        if stop == capacity:
            self._release(space)

    def _release(self, space: Workspace) -> None:
        """The buffers are let go, since an earlier draft may still count their rows."""
        rows, weights = self._held[: self._count], self._held_weights[: self._count]
        self._held, self._held_weights, self._count = unset(), unset(), 0
        if len(rows):
            self._own_summary().update(rows, weights if len(weights) else None, space)

    def collect(self, block: Block) -> bool:
        """Take a small batch that needs only to be held, if it is one."""
        data, start = block.data, self._count
        stop = start + data.shape[0]
        plain = self._complete and not (block.sides or len(self._held_weights))
        plain = plain and self.totals is None
        if plain and stop < len(self._held) and blocks.is_dense(data) and dense.all_finite(data):
            self._held[start:stop], self._count, self.rows = data, stop, self.rows + stop - start
            return True
        return False

    def will_multiply(self, block: Block) -> bool:
        """Whether a block might do more than be held."""
        return self._count + len(block) >= self._least_unheld(block.data)

    def finish(self, space: Workspace) -> None:
        self._release(space)
        self._capacity = 0  # the summary may go on in another form
        self._own_summary().finish(space)
        self.summary.moments = self.summary.moments.recentred()

    def finished(self, name: str | None = None) -> Accumulator:
        """A finished copy that holds no sample, and whose rows messages call `name`.

        This one is left as it is, so that reading a result does not change later ones.
        """
        done = self.draft()
        done.summary, done._borrowed = copy.deepcopy(self.summary), False
        done.finish(Workspace())
        done.summary.conceal()
        if done.fit:
            done.fit.conceal()
        done._first = name or done._first
        return done

    def merge(self, other: Self) -> None:
        """Take in a finished accumulator, which is left as it is."""
        if len(other.present):
            self._columns = other._columns if self._columns is None else self._columns
            if self._reconcile(other.present, other._first):
                self.finish(Workspace())
                self.summary.merge(other.summary)
                self._add_totals(unset() if other.totals is None else other.totals)
                if self.fit and other.fit and (between := self.fit.merge(other.fit)) is not None:
                    self.summary.add_spread(between, Workspace())
                    self.summary.finish(Workspace())
                self.summary.moments = self.summary.moments.recentred()
                self.rows += other.rows
                self.ragged = self.ragged | other.ragged
                if self.ragged.any():
                    self.summary.ignore(self.ragged)
                    self._complete = False
            else:
                self.dropped_rows += other.rows
        self.empty_rows += other.empty_rows
        self.dropped_rows += other.dropped_rows
