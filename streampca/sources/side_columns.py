"""Data that runs beside the samples, such as weights and targets."""

from collections.abc import Iterator

import numpy as np

from ..errors import DataError
from ..formats.labels import Labels
from ..options import Data, ReadOptions
from ..storage.parts import Rows
from .alignment import Follower, rows_beside
from .batches import Batches
from .building import Request
from .cursor import values_of
from .lazy import LazySource, counted
from .opening import open_source
from .scans import RowScan
from .selections import as_array
from .source import Source
from .steps import Steps


def _open(data: Data, samples: Labels, reading: ReadOptions, name: str) -> Source:
    fills = reading.unwritten != "error" and not isinstance(data, Source)
    options = ReadOptions(
        unwritten="fill" if fills else "error",
        join=reading.join,
        storage_options=reading.storage_options,
    )
    column = open_source(data, Request(options, column_allowed=True, beside=samples), name)
    if isinstance(column, LazySource):  # whose chunks need not line up with the data's
        column = column.counted()
        labels = column.sample_labels if column.chosen is None else None
        column = _in_memory(column.computed(), column, name)
        return column.changed(sample_labels=labels) if labels else column
    return column


def _in_memory(values: Data, like: Source, name: str) -> Source:
    return open_source(values, Request(), name).changed(features=like.features)


def _at(column: Source, rows: Rows, name: str) -> Source:
    """A column that is in step with the data is read as it is needed, and any other now."""
    if isinstance(rows, range) and column.order is None:
        whole = len(rows) == column.shape[0]
        return column if whole else column.select(slice(rows.start, rows.stop))
    return _in_memory(values_of(column)[as_array(rows)], column, name)


def _aligned(data: Data, source: Source, reading: ReadOptions, name: str) -> Source:
    """Data with a row for each stored row of `source`, matched by label where both have labels."""
    column = _open(data, source.sample_labels[0], reading, name)
    if name == "sample_weight" and column.shape[1] != 1:
        raise DataError(f"{name} has shape {column.shape}; it needs one number for each sample")
    return _at(column, rows_beside(column.row_labels(), source.sample_labels, name), name)


def row_scan(
    source: Source, steps: Steps, reading: ReadOptions, missing: str, **sides: Data
) -> RowScan:
    """A scan with those of the named side columns that are not None."""
    scan = RowScan(source, steps, {}, missing == "drop_samples")
    for name, data in sides.items():
        if data is not None:
            scan.source = counted(scan.source)
            scan.sides[name] = _aligned(data, scan.source, reading, name)
    return scan


def with_weights(
    batches: Batches, reading: ReadOptions, weights: Data
) -> Iterator[tuple[Source, Data]]:
    """Each batch with its part of `weights`, which run along the whole stream."""
    if weights is None:
        yield from ((source, None) for source in batches)
        return
    column = _open(weights, batches.head.sample_labels[0], reading, "sample_weight")
    follower, values = Follower(column.row_labels(), "sample_weight"), None
    # Once its rows are found, a batch's weights go by position.
    bare = [Labels((part.size,), ("dim_0",)) for part in column.sample_labels]
    column = column.changed(sample_labels=bare)
    for source in map(counted, batches):
        pieces = [follower.rows_for(part) for part in source.sample_labels]
        if len(pieces) == 1 and isinstance(rows := pieces[0], range) and column.order is None:
            yield source, column.select(slice(rows.start, rows.stop))
        else:
            values = values_of(column) if values is None else values
            yield source, values[np.concatenate(list(map(as_array, pieces)))]
    follower.finish()
