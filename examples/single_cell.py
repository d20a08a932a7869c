"""From raw counts on disk to pictures, and to the scores that scanpy's neighbours start from.

The counts are streamed from the file, so the same calls serve for millions of cells.
"""

import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import streampca
from streampca import plot

RECIPE = [{"normalize_total": "median"}, "log1p"]
READING = {"samples": "passed_qc", "memory": "32MB"}


def write_counts(path, cells=40_000, genes=2000):
    """Five kinds of cell with marker genes, two donors, and some nearly empty droplets."""
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(-1.8, 1.2, genes) * np.where(rng.random((5, genes)) < 0.02, 6, 1)
    kind = rng.choice(5, cells, p=[0.4, 0.25, 0.2, 0.1, 0.05])
    depth = rng.lognormal(0, 0.3, cells) * np.where(rng.random(cells) < 0.08, 0.05, 1)
    pieces = (
        sparse.csr_matrix(rng.poisson(depth[rows, None] * profiles[kind[rows]]), dtype=np.float32)
        for rows in np.array_split(np.arange(cells), 20)
    )
    counts = sparse.vstack(list(pieces))
    obs = pd.DataFrame(
        {
            "kind": np.array(["T cell", "B cell", "monocyte", "NK cell", "platelet"], object)[kind],
            "donor": np.where(np.arange(cells) < cells // 3, "first", "second").astype(object),
            "passed_qc": counts.sum(axis=1).A1 >= 100,
        },
        index=pd.Index([f"cell{at}" for at in range(cells)], dtype=object),
    )
    var = pd.DataFrame(index=pd.Index([f"gene{at}" for at in range(genes)], dtype=object))
    anndata.AnnData(counts, obs, var).write_h5ad(path)


def analyse(path):
    genes = streampca.variable_features(path, 200, groups="donor", preprocess=RECIPE, **READING)
    pca = streampca.fit(path, 10, preprocess=RECIPE, features=genes, scale=True, clip=10, **READING)
    return pca, pca.to_anndata(path, **READING)  # the annotations and results, without the counts


def draw(pca, result, folder):
    plot.scree(pca).savefig(folder / "scree.png")
    plot.loadings(pca).savefig(folder / "genes.png")
    kinds = result.obs["kind"].to_numpy()
    plot.scores(result.obsm["X_pca"], pca=pca, color=kinds).savefig(folder / "cells.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_counts(counts := Path(scratch, "counts.h5ad"))
        print(f"{counts.stat().st_size / 1e6:.0f} MB of counts, under {READING['memory']}")
        pca, result = analyse(counts)
    print(f"{result.n_obs} cells, {pca.feature_mask_.sum()} of {result.n_vars} genes")
    print("Share of variance:", pca.explained_variance_ratio_.round(3))
    draw(pca, result, folder := Path(tempfile.mkdtemp(prefix="single-cell-")))
    print("The pictures are in", folder)
