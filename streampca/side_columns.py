"""Data that runs beside the samples, such as weights and targets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .errors import DataError
from .execution.scans import RowScan
from .io.lazy import LazySource, counted
from .io.opening import Batches, Request, open_source
from .io.source import Source
from .options import ReadOptions
from .preprocessing import Steps


def open_column(data: Any, source: Source, reading: ReadOptions, name: str) -> Source | None:
    """Data that runs beside the samples of `source`, such as weights or targets."""
    if data is None:
        return None
    options = ReadOptions(
        unwritten="error" if reading.unwritten == "error" else "fill",
        storage_options=reading.storage_options,
    )
    request = Request(options, column_allowed=True)
    column = open_source(data, request, name)
    if isinstance(column, LazySource):  # whose chunks need not line up with the data's
        column = replace(open_source(column.computed(), request, name), features=column.features)
    if column.order is not None:
        raise DataError(f"{name} was opened with samples out of order; give it as an array")
    if column.shape[0] != source.stored_rows:
        raise DataError(
            f"{name} has {column.shape[0]} rows, but {source.name} has {source.stored_rows}"
        )
    return column


def row_scan(
    source: Source, steps: Steps, reading: ReadOptions, weights: Any, targets: Any = None
) -> RowScan:
    """A scan whose weights and targets are checked to be as long as the data."""
    if weights is None and targets is None:
        return RowScan(source, steps)
    source = counted(source)
    sample_shape = source.sample_labels[0].shape
    if len(sample_shape) > 1 and getattr(weights, "shape", None) == sample_shape:
        weights = np.ravel(weights)
    column = open_column(weights, source, reading, "sample_weight")
    if column and column.shape[1] != 1:
        raise DataError(
            f"sample_weight has shape {column.shape}; it needs one number for each sample"
        )
    return RowScan(source, steps, column, open_column(targets, source, reading, "y"))


def with_weights(
    batches: Batches, reading: ReadOptions, weights: Any
) -> Iterator[tuple[Source, Source | None]]:
    """Each batch with its part of `weights`, which are counted along the whole stream."""
    if weights is None:
        yield from ((source, None) for source in batches)
        return
    request = Request(ReadOptions(storage_options=reading.storage_options), column_allowed=True)
    column = open_source(weights, request, "sample_weight")
    if isinstance(column, LazySource):  # computed once, and not again for each batch
        column = open_source(column.computed(), request, "sample_weight")
    seen, length = 0, column.shape[0]
    for source in map(counted, batches):
        start, seen = seen, seen + source.stored_rows
        if seen > length:
            raise DataError(f"sample_weight has {length} rows, but the batches have {seen} or more")
        yield source, column.select(slice(start, seen))
    if seen < length:
        raise DataError(f"sample_weight has {length} rows, but the batches have {seen}")
