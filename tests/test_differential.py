"""Random jobs, against each format's own library followed by NumPy's SVD.

Each seed draws a container, its dtype and gaps, the order of its labels, side columns, options,
a solver and an entry point. STREAMPCA_SEEDS=1000:21000 makes a long run.
"""

import os
import pickle
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from containers import CONTAINERS, MARK, OF_NETCDF, Piece
from numpy.testing import assert_allclose, assert_array_equal

import streampca

pytestmark = pytest.mark.filterwarnings("ignore")  # the writers' remarks on their own formats

SEEDS = range(*map(int, os.environ.get("STREAMPCA_SEEDS", "0:300").split(":")))
K = 3
CONTINUED = ["partial_fit", "merge", "save", "pickle"]
ENTRIES = ["fit", "fit_transform", "transform", "transform", "stats", "regress", *CONTINUED]


def by_column(block):
    return block * np.linspace(1, 2, block.shape[1])


STEPS = {
    None: (None, lambda X: X),
    "log1p": ("log1p", np.log1p),
    "l2": ("l2", lambda X: X / np.linalg.norm(X, axis=1, keepdims=True)),
    "total": ([{"normalize_total": 50}, "log1p"], lambda X: np.log1p(50 * X / X.sum(1)[:, None])),
    "callable": (by_column, by_column),
}


class Case:
    """A draw, and the data that follows from it. `refused` says why the job must be an error."""

    def __init__(self, seed, folder):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.drawn, self.folder, self.files = {}, folder, 0
        self.refused = None
        self.draw_data()
        self.draw_job()
        self.make_values()
        self.make_labels()

    def pick(self, name, choices):
        self.drawn[name] = self.rng.choice(choices)
        setattr(self, name, self.drawn[name])

    def __str__(self):
        drawn = {**self.drawn, "refused": self.refused}
        return " ".join(f"{name}={value!r}" for name, value in drawn.items() if value)

    def draw_data(self):
        self.pick("container", list(CONTAINERS))
        self.kind = kind = CONTAINERS[self.container]
        self.pick("encoding", kind.encodings)
        self.pick("gaps", [None, None, "rows", "features", "scattered", "rows features scattered"])
        suits = {
            "nan": lambda dtype: dtype.kind == "f" or not self.gaps,
            "valid_min": lambda dtype: dtype.kind != "u",
            "default fill": lambda dtype: dtype.itemsize > 1,  # bytes have none
        }.get(self.encoding, lambda _: True)
        self.pick("dtype", [code for code in kind.dtypes if suits(np.dtype(code))])
        can_pack = "_FillValue" in kind.encodings and self.encoding in OF_NETCDF
        self.pick("packed", [False, can_pack])
        self.pick("transposed", [False, False, kind.labels in (None, "field")])
        frame = self.container == "pandas"
        self.pick("index", ["text", "range", "integers", "multi"] if frame else [None])
        self.pick("grid", [False, kind.labels == "field"])
        self.pick("multi_columns", [False, False, frame])

    def draw_job(self):
        self.pick("entry", ENTRIES)
        stacks = ["list", "glob"] * ("dask" not in self.container and self.container != "lists")
        batches = ["iterator"] * (self.entry not in ("fit_transform", "regress"))
        self.pick("parts", [None, None, None, *stacks, *batches])
        self.pick("wide", [False, False, self.entry != "regress"])
        streamed = self.entry in CONTINUED or self.parts == "iterator"
        solvers = ["auto", "covariance", "incremental"] * (4 if streamed else 1)
        self.pick("solver", [*solvers, "krylov", "gram"])
        if streamed and self.solver in ("krylov", "gram") and self.entry != "stats":
            self.refused = "the solver keeps no state"
        means = ["mean"] * 2 * (not streamed and self.entry != "regress")  # needs a second pass
        self.pick("missing", ["error", *["drop_samples", "drop_features"] * 2, *means])
        self.pick("center", [True, True, True, False])
        self.pick("scale", [False, False, True])
        self.pick("features", [None, None, None, "mask", "indices", "names", "labelled"])
        self.pick("factor", [None, None, "array", "labelled"])
        sums = ["l2", "total"] * (self.gaps in (None, "rows"))
        dense = self.container not in ("sparse", "anndata", "h5ad", "anndata zarr")
        own = ["callable"] * (dense and self.entry != "save")
        self.pick("preprocess", [None, None, None, "log1p", *sums, *own])
        self.pick("weights", [None, None, "counts", "zeros", "shares"])
        self.pick("samples", [None, None, None, "mask", "mask", "indices", "slice"])
        self.pick("sides", [None, None, "Series", "DataArray"])
        self.pick("mistake", [None] * 16 + ["absent label", "NaN weight", "flipped", "gap in y"])

    def make_values(self):
        """One spare column serves as the extra feature of a query."""
        n, d = self.n, self.d = (24, 48) if self.wide else (90, 12)
        numbers = self.numbers
        signal = numbers.normal(size=(n, 4)) * [14, 9, 6, 3] @ numbers.normal(size=(4, d + 1))
        values = (signal + numbers.normal(40, 4, signal.shape)).clip(0, 100)
        values = (values * 8).round() / 8 if "f" in self.dtype else values.round()
        values[numbers.random(values.shape) < 0.15] = 0
        gaps = self.gaps or ""
        scattered = numbers.choice(n, 3 * ("scattered" in gaps), replace=False)
        values[scattered, numbers.choice(d, len(scattered))] = np.nan
        values[:, numbers.choice(d, 2 * ("features" in gaps))] = np.nan
        values[numbers.choice(n, 3 * ("rows" in gaps))] = np.nan
        self.values, self.empty = values, np.isnan(values).all(axis=1)
        self.w = numbers.integers(1, 5, n).astype(float) if self.weights else np.ones(n)
        if self.weights == "zeros":
            self.w[np.setdiff1d(numbers.choice(n, n // 6), scattered)] = 0
        if self.weights == "shares":
            self.w /= self.w.sum()
        self.y = np.nan_to_num(values) @ numbers.normal(size=d + 1) + numbers.normal(size=n)
        if self.entry != "stats" and self.weights and self.rng.random() < 0.5:
            self.w[self.empty] = self.y[self.empty] = np.nan
        spoilt = self.rng.choice(
            np.flatnonzero(~np.isnan(values[:, :d]).any(axis=1)).tolist() or [0]
        )
        if self.mistake == "NaN weight" and self.weights and not (self.gaps or self.samples):
            self.w[spoilt], self.refused = np.nan, self.mistake
        if self.mistake == "gap in y" and not self.gaps:
            self.y[spoilt] = np.nan
        self.mask = numbers.random(n) < 0.8
        self.used = numbers.permutation(d) >= (3 if self.features else 0)
        self.factors = numbers.uniform(0.5, 2, d) if self.factor else np.ones(d)

    def make_labels(self):
        """Neither rows nor columns have their labels in sorted order, except times."""
        ids, d = self.numbers.permutation(self.n), self.d
        self.rows = {
            "range": pd.RangeIndex(self.n),
            "integers": pd.Index(ids),
            "multi": pd.MultiIndex.from_arrays([ids % 3, [f"s{at // 3}" for at in ids]]),
        }.get(self.index, pd.Index([f"s{at}" for at in ids]))
        self.columns = pd.Index([f"g{at}" for at in self.numbers.permutation(d + 1)])
        if self.kind.labels == "field":
            self.rows = pd.date_range("2000", periods=self.n, name="time")
            self.columns.name = "station"
        if self.multi_columns:
            self.columns = pd.MultiIndex.from_product([["b", "a"], self.columns])[::2]
        if self.grid:
            axes = {"lat": [40.0, 0.0, -40.0], "lon": np.arange(d // 3) * 10.0}
            self.columns = pd.MultiIndex.from_product(axes.values(), names=list(axes))

    def labelled(self, values, labels, form="Series"):
        """In an order of its own."""
        series = pd.Series(values, labels).iloc[self.numbers.permutation(len(labels))]
        if self.grid and labels.nlevels == 2:
            return series.to_xarray().transpose("lon", "lat")  # whose latitudes now rise
        return series.to_xarray() if form == "DataArray" and labels.name else series

    def of_features(self, values):
        if self.kind.labels is None:
            return pd.Series(values, self.columns[: self.d])  # goes by position
        return self.labelled(values, self.columns[: self.d], self.sides)

    def side(self, values, rows, needed):
        """A side column for these rows. A labelled one also has all the other rows."""
        if self.sides is None:
            return values[rows]
        if self.kind.labels in (None, "columns"):
            return pd.Series(values[rows], self.rows[rows])  # goes by position
        kept = np.arange(self.n)
        whole = needed[~self.empty[needed] & ~np.isnan(self.values[needed]).any(axis=1)]
        if self.mistake == "absent label" and len(whole):
            kept, self.refused = np.delete(kept, whole[0]), self.mistake
        return self.labelled(values[kept], self.rows[kept], self.sides)

    def piece(self, rows, reordered=False, turned=False):
        """Some rows in the container, and what its library reads, in the first piece's order."""
        d, order = self.d, np.arange(self.d)
        if reordered and self.kind.labels and not self.grid:
            extra = self.entry == "transform" and turned and self.preprocess in (None, "log1p")
            order = self.numbers.permutation(d + (extra and self.parts != "iterator"))
        if reordered and self.grid and self.mistake == "flipped":
            order, self.refused = order.reshape(3, -1)[::-1].ravel(), self.mistake
        dims = [*self.columns.names]
        dims.insert(len(dims) * self.transposed, "time")
        if turned:
            self.rng.shuffle(dims)
        self.files += 1
        index = self.rows[rows]
        path = self.folder / f"part{self.files}"
        piece = Piece(self, self.values[rows][:, order], index, self.columns[order], dims, path)
        data, read = self.kind.make(piece)
        read = np.ma.filled(np.ma.asarray(read).astype(float), np.nan)
        if self.encoding == "option":
            read = np.where(read == MARK, np.nan, read)
        assert_array_equal(np.isnan(read), piece.gaps, "the maker lost its gaps")
        return data, read[:, np.argsort(order)[:d]]

    def split(self, rows, count):
        cuts = self.rng.sample(range(1, len(rows)), min(count, len(rows)) - 1)
        return np.split(rows, sorted(cuts))

    def reading(self):
        options = {"missing_values": [MARK]} if self.encoding == "option" else {}
        return options | ({"sample_axes": 1} if self.transposed and not self.kind.labels else {})

    def call(self, rows, later=False):
        """The data and keywords of one call, the rows that it takes, and their values."""
        folder = self.folder = self.folder.parent / f"call{self.files}"
        folder.mkdir()
        stream = self.parts == "iterator"
        # The parts of a stack must have their features in one order.
        made = [
            self.piece(some, *[(later and not self.parts) or (stream and (later or at > 0))] * 2)
            for at, some in enumerate(self.split(rows, 3 if self.parts else 1))
        ]
        data = [each for each, _ in made]
        if self.parts == "glob" and isinstance(data[0], Path):
            data = f"{folder}/part*"
        data = iter(data) if stream else data if self.parts else data[0]
        options, chosen = self.reading(), np.arange(len(rows))
        if self.samples == "mask":
            chosen = chosen[self.mask[rows]]
            options["samples"] = self.side(self.mask, rows, rows)
        elif self.samples == "indices":
            chosen = chosen[self.mask[rows]]
            chosen = options["samples"] = chosen if stream else self.numbers.permutation(chosen)
        elif self.samples == "slice":
            options["samples"] = slice(1, None, self.rng.choice([1, 2]))
            chosen = chosen[options["samples"]]
        if self.weights:
            options["sample_weight"] = self.side(self.w, rows, rows[chosen])
        return data, options, rows[chosen], np.vstack([read for _, read in made])[chosen]

    def model_options(self):
        options = {"missing": self.missing, "center": self.center}
        options["preprocess"] = STEPS[self.preprocess][0]
        named = self.kind.labels and self.columns.nlevels == 1
        if self.features == "labelled":
            options["features"] = self.of_features(self.used)
        elif self.features == "names" and named:
            options["features"] = list(self.numbers.permutation(self.columns[:-1][self.used]))
        elif self.features:
            indices = self.numbers.permutation(np.flatnonzero(self.used))
            options["features"] = self.used if self.features == "mask" else indices
        if self.entry == "regress":
            return options
        if self.factor:
            labelled = self.factor == "labelled"
            options["feature_factor"] = self.of_features(self.factors) if labelled else self.factors
        return options | {"solver": self.solver, "scale": self.scale}


def divisor(w):
    return w.sum(axis=0) - np.minimum(1, (w**2).sum(axis=0) / w.sum(axis=0))


class Reference:
    """The rows and features that a fit uses, and their covariance in the scaled space."""

    def __init__(self, case, rows, values):
        self.case, X = case, STEPS[case.preprocess][1](values)
        gaps = np.isnan(X)
        self.used = case.used & ~gaps.all(axis=0)
        self.kept = ~gaps[:, self.used].all(axis=1)
        scattered = gaps & self.used & self.kept[:, None]
        bad_y = np.isnan(case.y[rows]) & self.kept & (case.entry == "regress")
        if case.missing == "drop_samples":
            self.kept &= ~scattered.any(axis=1)
        if (bad_y & self.kept).any() or (case.missing == "error" and scattered.any()):
            case.refused = "a gap"
        elif case.missing == "drop_features":
            self.used &= ~scattered.any(axis=0)
        self.X, self.w = X[self.kept][:, self.used], case.w[rows][self.kept]
        w = self.w[:, None]
        self.mean = np.nansum(w * self.X, axis=0) / (w * ~np.isnan(self.X)).sum(axis=0)
        spread = np.sqrt(np.nansum(w * (self.X - self.mean) ** 2, axis=0) / divisor(w))
        varies = case.scale & (spread > 1e-12)
        self.gain = case.factors[self.used] / np.where(varies, spread, 1)
        self.Z = self.scaled(self.X) * np.sqrt(w / divisor(w))

    def scaled(self, X):
        return (np.where(np.isnan(X), self.mean, X) - self.mean * self.case.center) * self.gain

    def check_model(self, pca):
        variances = np.linalg.svd(self.Z, compute_uv=False)[:K] ** 2
        assert_array_equal(pca.feature_mask_, self.used, "features used")
        assert pca.n_samples_seen_ == self.kept.sum(), "samples used"
        assert_allclose(pca.explained_variance_, variances, rtol=1e-5, err_msg="variances")
        if self.case.center:
            assert_allclose(pca.mean_[self.used], self.mean, rtol=1e-6, err_msg="means")
        V = pca.components_[:, self.used]
        assert_allclose(V @ V.T, np.eye(K), atol=1e-6, err_msg="orthonormality")
        residuals = V @ self.Z.T @ self.Z - variances[:, None] * V
        assert np.linalg.norm(residuals, axis=1).max() <= 1e-5 * variances[0], "components"

    def check_scores(self, pca, found, values):
        self.check_model(pca)
        X = STEPS[self.case.preprocess][1](values)[:, self.used]
        expected = self.scaled(X) @ pca.components_[:, self.used].T
        gaps = np.isnan(X)
        expected[gaps.all(axis=1) if self.case.missing == "mean" else gaps.any(axis=1)] = np.nan
        limit = 1e-5 * np.linalg.norm(self.Z, 2)
        assert_allclose(np.asarray(found), expected, rtol=1e-6, atol=limit, err_msg="scores")


# Each entry point prepares its data, and returns the job to run: the calls and their checks.


def fitted(case):
    data, options, rows, values = case.call(np.arange(case.n))
    reference, model = Reference(case, rows, values), case.model_options()
    if case.entry == "transform":
        gaps = np.isnan(case.values[:, : case.d][:, reference.used])
        fine = ~gaps.any(axis=1) | gaps.all(axis=1) | (case.missing == "mean")
        case.folder = case.folder.parent  # out of reach of the glob
        query, asked = case.piece(np.flatnonzero(fine)[:20], reordered=True, turned=True)

    def job():
        pca = streampca.StreamingPCA(K, **model)
        if case.entry == "fit_transform":
            return reference.check_scores(pca, pca.fit_transform(data, **options), values)
        pca.fit(data, **options)
        if case.entry == "transform":
            return reference.check_scores(pca, pca.transform(query, **case.reading()), asked)
        reference.check_model(pca)

    return job


def continued(case):
    """A saved or pickled model begins with `fit`, on enough rows to give a result."""
    rows, head = np.arange(case.n), case.n * 2 // 3
    stored = case.entry in ("save", "pickle")
    batches = [rows[:head], rows[head:]] if stored else case.split(rows, 3)
    calls = [case.call(some, at > 0 and case.entry != "merge") for at, some in enumerate(batches)]
    reference = Reference(case, *(np.concatenate([call[at] for call in calls]) for at in (2, 3)))
    model = case.model_options()

    def job():
        pca, shards = streampca.StreamingPCA(K, **model), []
        for at, (data, options, *_) in enumerate(calls):
            if case.entry == "merge":
                shards.append(streampca.StreamingPCA(K, **model).partial_fit(data, **options))
            elif at == 0 and case.entry == "pickle":
                pca = pickle.loads(pickle.dumps(pca.fit(data, **options)))
            elif at == 0 and case.entry == "save":
                pca.fit(data, **options).save(case.folder / "model.h5")
                pca = streampca.load(case.folder / "model.h5")
            else:
                pca.partial_fit(data, **options)
        reference.check_model(streampca.merge(shards) if shards else pca)

    return job


def stats(case):
    data, options, rows, values = case.call(np.arange(case.n))

    def job():
        step, function = STEPS[case.preprocess]
        found = streampca.stats(data, preprocess=step, **options)
        X = np.ma.masked_invalid(function(values)[case.w[rows] > 0])
        w = np.ma.masked_array(case.w[rows][case.w[rows] > 0, None] * np.ones(case.d), X.mask)
        mean = (w * X).sum(axis=0) / w.sum(axis=0)
        expected = {"mean": mean, "var": (w * (X - mean) ** 2).sum(axis=0) / divisor(w)}
        expected |= {"min": X.min(axis=0), "max": X.max(axis=0)}
        expected |= {"n_missing": len(X) - X.count(axis=0), "n_nonzero": (X.filled(0) != 0).sum(0)}
        for name, right in expected.items():
            assert_allclose(getattr(found, name), np.ma.filled(right, np.nan), 1e-6, err_msg=name)

    return job


def regress(case):
    data, options, rows, values = case.call(np.arange(case.n))
    reference, model = Reference(case, rows, values), case.model_options()
    y = case.side(case.y, np.arange(case.n), rows)

    def job():
        line = streampca.regress(data, y, **model, **options)
        root = np.sqrt(reference.w)
        design = np.column_stack([reference.X, np.full(len(root), float(case.center))])
        target = case.y[rows][reference.kept]
        best = np.linalg.lstsq(design * root[:, None], target * root)[0]
        assert not line.coef_[~reference.used].any(), "unused features"
        found = [*line.coef_[reference.used], line.intercept_]
        assert_allclose(found, best, atol=1e-5 * np.abs(best).max(), err_msg="coefficients")

    return job


JOBS = {"stats": stats, "regress": regress} | dict.fromkeys(CONTINUED, continued)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_job_agrees_with_the_reference(seed, tmp_path):
    case = Case(seed, tmp_path / "call")
    try:
        job = JOBS.get(case.entry, fitted)(case)
        if case.refused:
            with pytest.raises(streampca.StreamPCAError):
                job()
        else:
            job()
    except (Exception, pytest.fail.Exception) as error:
        what = " ".join(str(error).split())[:200]
        raise AssertionError(f"seed={seed} {case}: {type(error).__name__}: {what}") from error
