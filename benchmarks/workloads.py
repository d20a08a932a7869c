"""What is measured: the named workloads with their targets, and a sweep of other shapes."""

import itertools
import random
from dataclasses import dataclass, field, replace

from .jobs import JOBS, Job

STREAMING_PEERS = ("sklearnex", "scanpy", "scikit-learn", "dask-ml")


@dataclass(frozen=True)
class Workload:
    """`storage` is "<format> <codec>". `chunks` of None lets the format choose."""

    rows: int
    width: int
    storage: str = "zarr zstd"
    chunks: tuple | None = None
    k: int | None = 20
    dtype: str = "float32"
    task: str = "fit"
    decay: float = 0.7
    density: float = 0.0
    batch: int = 0
    variant: str = ""  # what is switched on; see `data.prepared`
    options: dict = field(default_factory=dict)
    peers: tuple = STREAMING_PEERS[:2]
    target: float = 2
    job: Job | None = None  # which brings its own data, reference and contenders

    @property
    def data_name(self):
        """Workloads with the same name share their files."""
        chunks = "x".join(map(str, self.chunks or ()))
        gaps = "land" * (self.variant == "missing")
        parts = (
            self.rows,
            self.width,
            self.dtype,
            self.decay,
            self.density,
            self.storage,
            chunks,
            gaps,
            self.job and self.task,
        )
        return "-".join(str(part) for part in parts if part).replace(" ", "-")


TALL = Workload(2_000_000, 256, chunks=(20_000, 256), peers=STREAMING_PEERS)
CELLS = Workload(300_000, 2000, "h5ad none", k=50, density=0.075, peers=("scanpy",), target=4)
GENES = replace(CELLS, rows=100_000, width=30_000, density=0.04)
STREAM = Workload(
    100_000, 512, "memory", task="stream", batch=1000, peers=("sklearnex", "scikit-learn")
)
WIDE = Workload(10_000, 40_000, chunks=(250, 40_000), decay=0.5, peers=("svd_compressed",))
GENOTYPES = Workload(
    12_000, 60_000, "bed", k=10, dtype="uint8", peers=("plink2",), target=10,
    options={"scale": "binomial", "missing": "mean", "memory": "512MB"},
)  # fmt: skip


def _job(task, *shape, **more):
    job = JOBS[task]
    return Workload(*shape, task=task, job=job, peers=tuple(job.contenders)[1:], **more)


NAMED = {
    "tall": replace(TALL, target=2.4),
    "gzip": Workload(1_000_000, 128, "hdf5 gzip", target=3.5),
    "embeddings": Workload(500_000, 768, "hdf5 none", target=3.5),
    "transform": replace(TALL, task="transform", peers=("dask",), target=2.6),
    "stream": replace(STREAM, target=4),
    "trickle": replace(STREAM, rows=64_000, width=128, batch=32, target=40),
    "wide-stream": replace(
        STREAM, rows=5000, width=20_000, batch=250, peers=("scikit-learn",), target=15
    ),
    "wide": replace(WIDE, options={"memory": "512MB"}, target=3),
    "cells": CELLS,
    "cells-pipeline": replace(GENES, variant="pipeline", peers=("scanpy",), target=3),
    "cluster": replace(TALL, task="cluster", peers=("scanpy", "dask-ml"), target=2.5),
    "reduce": Workload(
        500_000, 384, "memory", k=128, task="scores", peers=("sklearn float32",), target=1.5
    ),
    "genotypes": GENOTYPES,
    "genotypes, deep": replace(GENOTYPES, k=20, target=3.5),
    "parquet": Workload(400_000, 384, "parquet", peers=("sklearnex",), target=2.2),
    "csv": Workload(400_000, 100, "csv", peers=("sklearnex",), target=1),
    "tall-all": replace(TALL, k=None, peers=("sklearnex",)),
    "cells-recipe": _job("recipe", 100_000, 20_000, "h5ad none", k=50, density=0.06, target=3),
    "anomalies": _job("anomalies", 7300, 90 * 180, "files netcdf", k=10, target=5),
}

BASE = Workload(500_000, 256, chunks=(20_000, 256), peers=("sklearnex",))
SMALL = replace(BASE, rows=1000, width=20, chunks=(1000, 20), k=5)
IN_MEMORY = replace(BASE, storage="memory", peers=("sklearn PCA",), target=1)
TINY = replace(IN_MEMORY, rows=1000, width=20, k=5)


def _width(width, rows, **changes):
    return replace(
        BASE, rows=rows, width=width, chunks=(max(500, 2**22 // width), width), **changes
    )


SWEEP = {
    "d=3": _width(3, 30_000_000, k=2),
    "d=32": _width(32, 4_000_000),
    "d=256": BASE,
    "d=2048": _width(2048, 60_000),
    "d=4096": _width(4096, 30_000),
    "d=8192": _width(8192, 16_000, peers=("svd_compressed",)),
    "k=2": replace(BASE, k=2),
    "k=50": replace(BASE, k=50),
    "k=all": replace(BASE, k=None),
    "d=2048 k=all": _width(2048, 60_000, k=None),
    **{dtype: replace(BASE, dtype=dtype) for dtype in ("uint8", "int16", "float16", "float64")},
    "one-row chunks": replace(BASE, rows=20_000, chunks=(1, 256)),
    "one-column chunks": replace(BASE, chunks=(500_000, 1)),
    "square chunks": replace(BASE, chunks=(128, 128)),
    "500MB chunks": replace(BASE, rows=1_000_000, chunks=(500_000, 256)),
    "shards": replace(BASE, storage="zarr shards", chunks=(2000, 256)),
    "blosc": replace(BASE, storage="zarr blosc"),
    "zarr gzip": replace(BASE, storage="zarr gzip"),
    "no codec": replace(BASE, storage="zarr none"),
    "lzf": replace(BASE, storage="hdf5 lzf", chunks=None),
    "feature-major": replace(BASE, storage="npy fortran", chunks=None),
    "2000 files": replace(BASE, storage="files none", chunks=(250, 256)),
    "2000 lzf files": replace(BASE, storage="files lzf", chunks=(250, 256)),
    "bitshuffle": replace(BASE, storage="hdf5 bitshuffle", dtype="int16", chunks=(2000, 256)),
    "csc": replace(CELLS, rows=100_000, storage="h5ad csc", target=2),
    "h5ad gzip": replace(CELLS, rows=100_000, storage="h5ad gzip", target=2),
    **{
        variant: replace(BASE, variant=variant)
        for variant in ("weights", "masks", "missing", "l2", "cold")
    },
    "in memory": IN_MEMORY,
    "in memory, small": TINY,
    "in memory, float64": replace(IN_MEMORY, dtype="float64"),
    "in memory, 100k x 50": replace(IN_MEMORY, rows=100_000, width=50, k=10),
    "in memory, 200 x 3000": replace(IN_MEMORY, rows=200, width=3000),
    "small file": replace(SMALL, peers=("sklearnex", "scikit-learn")),
    "scores": replace(BASE, task="scores", peers=("dask",)),
    "scores, small": replace(TINY, task="scores"),
    "inverse": replace(IN_MEMORY, task="inverse"),
    "inverse, small": replace(TINY, task="inverse"),
    "regress": replace(BASE, task="regress", peers=("sklearnex",)),
    "regress, small": replace(SMALL, task="regress"),
    "sklearn class": replace(STREAM, task="estimator"),
    "command line": replace(BASE, task="command"),
    "command line, small": replace(SMALL, task="command"),
    "cluster, small": replace(SMALL, task="cluster", peers=("scanpy",)),
}


def _crossed(count):
    """Every axis at once: each one's levels are dealt out in a seeded, shuffled order."""
    rng = random.Random(0)

    def dealt(*levels):
        hand = list(itertools.islice(itertools.cycle(levels), count))
        rng.shuffle(hand)
        return hand

    hands = (
        dealt(3, 32, 256, 256, 768, 2048),
        dealt(2, 50, None),
        dealt("uint8", "int16", "float16", "float32", "float64"),
        dealt(
            *("zarr zstd", "zarr blosc", "zarr gzip", "zarr none", "zarr shards"),
            *("hdf5 gzip", "hdf5 lzf", "hdf5 none"),
        ),
        dealt("rows", "columns", "squares", "whole"),
        dealt("", "", "weights", "masks", "missing", "l2"),
    )
    for width, k, dtype, storage, layout, variant in zip(*hands, strict=True):
        rows = 60_000_000 // width
        chunks = {
            "rows": (2**16 // width, width),
            "columns": (rows // 10, 1),
            "squares": (max(256, 2**16 // width), min(256, width)),
            "whole": (rows // 10, width),
        }[layout]
        variant = "" if variant == "missing" and "int" in dtype else variant
        k = k and min(k, 3 * width // 4)
        name = f"d={width} k={k or 'all'} {dtype} {storage} {chunks[0]}x{chunks[1]} {variant}"
        # scanpy is wrong or fails on the other dtypes, and takes minutes on few features.
        peers = STREAMING_PEERS[: 1 + (dtype in ("float32", "float64") and width >= 256)]
        yield (
            name.strip(),
            Workload(rows, width, storage, chunks, k, dtype, variant=variant, peers=peers),
        )


CROSSED = dict(_crossed(24))
GROUPS = {"named": NAMED, "sweep": SWEEP, "crossed": CROSSED}
WORKLOADS = NAMED | SWEEP | CROSSED
