"""From raw counts in an h5ad file to the scores that scanpy's neighbours and UMAP start from.

The counts are streamed from the file, so the same calls serve for millions of cells.
"""

import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import streampca

NORMALISE = [{"normalize_total": 1e4}, "log1p"]


def write_counts(path, cells=1500, genes=800, kinds=5):
    """Several kinds of cell with marker genes, uneven depth, and some nearly empty droplets."""
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(-2, 1, genes) * np.where(rng.random((kinds, genes)) < 0.05, 12, 1)
    kind = rng.integers(kinds, size=cells)
    depth = rng.lognormal(0, 0.3, cells) * np.where(rng.random(cells) < 0.08, 0.05, 1)
    counts = rng.poisson(depth[:, None] * profiles[kind]).astype(np.float32)
    obs = pd.DataFrame(
        {"kind": pd.Categorical(kind), "passed_qc": counts.sum(axis=1) >= 50},
        index=pd.Index([f"cell{at}" for at in range(cells)], dtype=object),
    )
    var = pd.DataFrame(index=pd.Index([f"gene{at}" for at in range(genes)], dtype=object))
    anndata.AnnData(sparse.csr_matrix(counts), obs, var).write_h5ad(path)


def analyse(path):
    stats = streampca.stats(path, samples="passed_qc", preprocess=NORMALISE)
    detected = np.flatnonzero(stats.n_nonzero >= 20)
    dispersion = stats.var[detected] / stats.mean[detected]
    variable = stats.feature_names[detected[np.argsort(-dispersion)[:400]]]

    pca = streampca.StreamingPCA(10, preprocess=NORMALISE, features=variable, scale=True, clip=10)
    scores = pca.fit_transform(path, samples="passed_qc")

    # The annotations and the results, without the counts.
    backed = anndata.read_h5ad(path, backed="r")
    result = anndata.AnnData(obs=backed.obs[backed.obs["passed_qc"]].copy(), var=backed.var)
    backed.file.close()
    pca.to_anndata(result, scores)
    return pca, result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_counts(Path(folder, "counts.h5ad"))
        pca, result = analyse(Path(folder, "counts.h5ad"))
    print(f"{result.n_obs} cells, {pca.feature_mask_.sum()} of {result.n_vars} genes")
    print("Share of variance:", pca.explained_variance_ratio_.round(3))
    print("Mean scores of each kind of cell:")
    print(pd.DataFrame(result.obsm["X_pca"][:, :4]).groupby(result.obs["kind"].to_numpy()).mean())
