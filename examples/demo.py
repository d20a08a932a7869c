"""Fit a Zarr store several times the memory ceiling, and recover the variances planted in it."""

import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import streampca

ROWS, WIDTH, CHUNK_ROWS = 500_000, 256, 10_000
CEILING = "96MB"
NOISE = 0.1
SPREAD = 10 * np.arange(1, 11) ** -0.7


def write_store(path):
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.standard_normal((WIDTH, len(SPREAD))))[0].T
    store = zarr.create_array(path, shape=(ROWS, WIDTH), chunks=(CHUNK_ROWS, WIDTH), dtype="f4")
    for first in range(0, ROWS, CHUNK_ROWS):
        signal = (rng.standard_normal((CHUNK_ROWS, len(SPREAD))) * SPREAD) @ directions
        noise = NOISE * rng.standard_normal((CHUNK_ROWS, WIDTH), np.float32)
        store[first : first + CHUNK_ROWS] = 3 + signal + noise


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "data.zarr")
    print(f"Writing {ROWS * WIDTH * 4 / 1e6:.0f} MB, to be fitted under a ceiling of {CEILING}\n")
    write_store(path)
    print(streampca.plan(path, len(SPREAD), memory=CEILING))
    start = time.perf_counter()
    pca = streampca.fit(path, len(SPREAD), memory=CEILING)
    print(f"\nFitted in {time.perf_counter() - start:.1f} s\n")

print("component    planted  recovered")
for number, (spread, found) in enumerate(zip(SPREAD, pca.explained_variance_, strict=True), 1):
    print(f"{number:9} {spread**2 + NOISE**2:10.3f} {found:10.3f}")
print(f"\nDrawing {ROWS:,} rows moves each variance by about {np.sqrt(2 / ROWS):.1%}.")
