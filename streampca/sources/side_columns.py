"""Data that runs beside the samples, such as weights, targets and groups."""

import os
from collections.abc import Iterator

import numpy as np

from ..errors import DataError, OptionError, listing, needing
from ..formats.foreign_labels import labelled
from ..formats.labels import Coordinate, Labels
from ..formats.times import ZONE, in_own_zone
from ..options import DEFAULT_READING, Data, ReadOptions
from ..storage.parts import Rows
from ..storage.remote import is_url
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


def _part_of_dates(dates: Coordinate, part: str) -> np.ndarray:
    with needing("xarray", f"the {part} of a date is found by xarray"):
        import xarray
    stored = xarray.Variable(dates.dims, dates.load(), dict(dates.attrs))
    try:
        decoded = xarray.coders.CFDatetimeCoder().decode(stored)
        if ZONE in dates.attrs and decoded.ndim == 1:
            local = in_own_zone(decoded.to_index(), dates.attrs).tz_localize(None)
            decoded = xarray.Variable(dates.dims, local)
        return np.asarray(getattr(xarray.DataArray(decoded).dt, part).values)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OptionError(f"{dates.name!r} has no {part!r} as dates have: {error}") from None


def _column(name: str, labels: Labels) -> np.ndarray | None:
    """A column or coordinate, or a part of its dates as in "time.month", for each sample."""
    stem, _, part = name.rpartition(".")
    if column := labels.column(name):
        values = column.keys if column.is_time else column.load()
    elif (column := labels.column(stem)) and column.is_time:
        values = _part_of_dates(column, part)
    else:
        return None
    return np.broadcast_to(labels.spread(values, column), labels.shape).ravel()


def _is_name(data: Data, source: Source, option: str) -> bool:
    """Text is the name of a column if there is one, and else a path."""
    if not isinstance(data, str):
        return False
    labels = source.sample_labels[0]
    if source.feature_names is not None and data in source.feature_names:
        raise OptionError(
            f"{option}={data!r} is a feature of {source.name}; "
            f"open a table with ids={data!r} to set that column aside"
        )
    dates = labels.column(data.rpartition(".")[0])
    if labels.column(data) or (dates and dates.is_time):
        return True
    if dates and not os.path.exists(data):
        raise OptionError(
            f"{option}={data!r} needs dates, but {dates.name!r} of {source.name} is text, numbers "
            "or objects; convert it, as pandas.to_datetime does"
        )
    if not (is_url(data) or os.path.splitext(data)[1] or os.path.exists(data) or "/" in data):
        names = listing((repr(c.name) for c in (*labels.coords, *labels.columns)), 30) or "none"
        raise OptionError(
            f"{option}={data!r} is neither a file nor a column or coordinate of the samples of "
            f"{source.name}; they have: {names}"
        )
    return False


def _named(name: str, source: Source, option: str) -> np.ndarray:
    parts = [_column(name, labels) for labels in source.sample_labels]
    found = [part for part in parts if part is not None]
    if len(found) < len(parts):
        raise DataError(f"{option}={name!r} is not in every part of {source.name}")
    if len({part.dtype.kind in "biuf" for part in found}) > 1:
        found = [part.astype(object) for part in found]
    return found[0] if len(found) == 1 else np.concatenate(found)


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


class SideColumn:
    """Any side column, text and dates included, in memory: for a `whole` source or for batches."""

    def __init__(
        self, data: Data, first: Source, reading: ReadOptions, option: str, whole: bool
    ) -> None:
        self.option, self.whole = option, whole
        self.named = data if _is_name(data, first, option) else ""
        if self.named:
            return
        if isinstance(data, str | os.PathLike | Source):
            column = _open(data, first.sample_labels[0], reading, option)
            self.values, labels = values_of(column), column.row_labels()
        else:
            given, samples = labelled(data), first.sample_labels[0]
            values, labels = given.values, given.labels
            if labels.has_named_axes and len(labels.dims) > 1:
                rows = [at for at, dim in enumerate(labels.dims) if dim in samples.dims] or [0]
            else:
                on_grid = labels.shape[1 : len(samples.shape)] == samples.shape[1:]
                rows = list(range(len(labels.dims)))[: max(1, len(samples.shape) * on_grid)]
            labels, values = labels.part(rows), np.moveaxis(values, rows, range(len(rows)))
            self.values = values.reshape(labels.size, values.size // max(1, labels.size))
            if (own := labels.coordinate(getattr(data, "name", None) or "")) and own.is_time:
                self.values = own.keys.reshape(-1, 1)  # in any calendar
        self.follower = Follower(labels, option, "the data has" if whole else "the batches have")

    def beside(self, source: Source) -> np.ndarray:
        """A row of values for each stored row of the source, or of the next batch."""
        if self.named:
            return _named(self.named, source, self.option)[:, None]
        pieces = [self.follower.rows_for(part) for part in source.sample_labels]
        if self.whole:
            self.finish()
        if isinstance(first := pieces[0], range) and all(isinstance(p, range) for p in pieces):
            return self.values[first.start : first.start + source.stored_rows]
        return self.values[np.concatenate(list(map(as_array, pieces)))]

    def finish(self) -> None:
        if not self.named:
            self.follower.finish()


def values_beside(
    data: Data, source: Source, reading: ReadOptions = DEFAULT_READING, name: str = "the column"
) -> np.ndarray:
    """A side column's value, of any kind, for each stored row of a source."""
    source = counted(source)
    values = SideColumn(data, source, reading, name, whole=True).beside(source)
    if values.shape[1] != 1:
        raise DataError(f"{name} has shape {values.shape}; it needs one value for each sample")
    return values[:, 0]


def _aligned(data: Data, source: Source, reading: ReadOptions, name: str) -> Source:
    """Data with a row for each stored row of `source`, matched by label where both have labels."""
    if _is_name(data, source, name):
        return open_source(
            _named(data, source, name), Request(column_allowed=True), f"{name}={data!r}"
        )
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
    if weights is None or _is_name(weights, batches.head, "sample_weight"):
        yield from ((source, weights) for source in batches)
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
