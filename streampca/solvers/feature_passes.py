"""Passes over blocks of features, which the Gram solver and Krylov on the samples' side share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..errors import GapError
from ..kernels import dense
from ..kernels.eigen import singular_rows
from ..sources.scans import FeatureScan, RowScan
from ..sources.source import Source
from ..storage.parts import Limits
from ..summaries.accumulator import Accumulator
from ..summaries.moments import Moments, Variances, mean_weight
from ..summaries.trial import Trial
from .gram_folds import Columns, Presence, Removal, Standardiser, new_columns
from .job import Job
from .scaling import Scaling, check_size

Array = np.ndarray


def _samples_kept(job: Job, known: Scaling) -> Array:
    """Which samples a survey used, from a pass that counts each one's values."""
    budget = job.problem.survey_budget()
    counts = job.runner.fold(job.named("presence"), job.scan, Presence, budget).pieces
    least = known.used.sum() if job.options.missing == "drop_samples" else 1
    return np.flatnonzero(np.concatenate(counts) >= least)


class _EmptySamples(Exception):
    """A pass that fills gaps has found samples without any value, which are left out."""

    def __init__(self, samples: Array) -> None:
        self.samples = samples


class FeaturePasses:
    """With `surveyed`, a pass by rows first settles which samples and features are used."""

    def __init__(
        self,
        job: Job,
        transposed: Source | None,
        limits: Limits,
        surveyed: bool,
        empty: Array | None = None,
    ) -> None:
        problem, scan = job.problem, job.scan
        sides = {name: np.asarray(scan.all_of(name)) for name in scan.sides}
        # A survey also refuses bad side columns, other than in rows that are left out anyway.
        for name, values in sides.items():
            surveyed |= not (np.isfinite(values) & ((values >= 0) | (name == "covariates"))).all()
        surveyed |= scan.steps.poisson  # a block of features does not have the rows' sums
        known = job.survey() if surveyed else job.unclipped
        kept = None if empty is None else np.delete(np.arange(problem.rows), empty)
        if known and (known.empty_rows or known.dropped_rows):
            kept = _samples_kept(job, known)
        sides = {name: np.nan_to_num(v if kept is None else v[kept]) for name, v in sides.items()}
        weights = sides["sample_weight"][:, 0] if "sample_weight" in sides else None
        self.job, self.stage = job, str(surveyed) if empty is None else "without empty samples"
        self.rows = problem.rows if kept is None else len(kept)
        check_size(job.options, self.rows, np.inf, problem.width)
        removal = Removal.of(sides, scan.levels, scan.steps.effects) if scan.design else None
        self.standardise = Standardiser(job.options, problem.factor, kept, weights, known, removal)
        by_rows = RowScan(problem.source, replace(scan.steps, effects=None, fill=None, bounds=None))
        self.scan = FeatureScan(by_rows, problem.width, transposed, limits)

    def named(self, name: str) -> str:
        return self.job.named(f"{name} {self.stage}")

    def run(
        self, name: str, trial: Trial | None, left: Array | None, product: int = 0
    ) -> tuple[Columns, Scaling]:
        """A pass with `new_columns`, and the scaling that it found."""
        job, weights, known = self.job, self.standardise.weights, self.standardise.known
        make = partial(new_columns, self.standardise, trial, left, product)
        fold = job.runner.fold(self.named(name), self.scan, make, job.estimate.budget)
        if fold.unseen is not None and len(fold.unseen):
            raise _EmptySamples(fold.unseen)
        rows, removal = np.hstack(fold.pieces), self.standardise.removal
        shift, remainder, squares, present = rows[:4]
        weight = float(self.rows if weights is None else weights.sum())
        summary = Variances(Moments(shift, remainder, weight, mean_weight(weights)), squares)
        ragged = np.zeros(len(shift), bool)
        data = Accumulator(summary, job.options.missing, present > 0, ragged, self.rows)
        data.totals = known.scale**2 if known and job.scan.steps.poisson else None
        scaling = job.scaling(data, removal.effects(rows[4:]) if removal else None)
        if not known:
            return fold, replace(scaling, empty_rows=job.problem.rows - self.rows)
        counts = ("empty_rows", "dropped_rows", "absent_features")
        return fold, replace(scaling, **{name: getattr(known, name) for name in counts})

    def components(self, name: str, left: Array, dtype: type) -> tuple[Array, Array, Scaling]:
        """The scatter's eigenpairs, from the Gram matrix's eigenvectors as columns."""
        fold, scaling = self.run(name, None, dense.padded(left, dtype))
        loadings = np.concatenate([each[:, : left.shape[1]] for each in fold.loadings], dtype=float)
        fold.loadings = ()
        singular, vectors = singular_rows(loadings.T)
        return singular**2, vectors, scaling


def by_features[T](
    job: Job, transposed: Source | None, limits: Limits, solve: Callable[[FeaturePasses], T]
) -> T:
    """Solve, and begin again if there are gaps that a block cannot settle by itself."""
    passes = partial(FeaturePasses, job, transposed, limits)
    try:
        return solve(passes(job.scan.steps.fill is not None))
    except GapError:
        again = partial(passes, True)
    except _EmptySamples as found:
        again = partial(passes, False, found.samples)
    return solve(again())  # here, where the traceback no longer holds the first try's arrays
