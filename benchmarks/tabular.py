"""The workloads on tables: writing their files, and a user's own loop over them."""

import numpy as np

SHARDS = 4


def write(workload, path, blocks):
    """`blocks(rows)` gives the values. The writers' settings are their defaults."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if workload.storage == "csv":
        import pandas as pd

        for first, block in blocks(50_000):
            frame = pd.DataFrame(block).add_prefix("x")
            frame.to_csv(path, mode="a" if first else "w", header=not first, index=False)
        return
    path.mkdir()
    for first, block in blocks(workload.rows // SHARDS):
        starts = np.arange(0, block.size + 1, workload.width)
        vectors = pa.ListArray.from_arrays(starts, block.ravel())
        table = pa.table({"id": first + np.arange(len(block)), "embedding": vectors})
        pq.write_table(table, path / f"{first:09}.parquet")


def read_loop(workload, path, rows):
    """By the fastest way found: Polars for each Parquet file, and pandas in chunks for CSV."""
    if workload.storage == "csv":
        import pandas as pd

        with pd.read_csv(path, chunksize=rows) as chunks:
            yield from (chunk.to_numpy() for chunk in chunks)
        return
    import polars as pl

    for name in sorted(path.iterdir()):
        vectors = pl.read_parquet(name, columns=["embedding"])["embedding"]
        values = vectors.list.to_array(workload.width).to_numpy()
        yield from np.split(values, range(rows, len(values), rows))
