"""Scores as the pictures read them: a piece at a time, with what is known of their samples."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..errors import DataError, OptionError
from ..estimator import StreamingPCA
from ..formats.foreign_labels import labelled
from ..formats.labels import Labels, concatenated
from ..kernels import blocks
from ..kernels.dense import row_slices
from ..options import Data, RunOptions
from ..outputs.labelled import COMPONENT
from ..outputs.mapping import RowFunction, map_rows
from ..sources.alignment import align, positions
from ..sources.building import Request
from ..sources.lazy import counted
from ..sources.opening import open_source
from ..sources.scans import RowScan
from ..sources.side_columns import values_beside
from ..sources.source import Source
from .style import shortened

Array = np.ndarray

ROWS_AT_ONCE = 2**18
COMPONENT_AXES = ((COMPONENT,), ("pc",))


def _open(values: Data) -> Source:
    """Labelled scores have a sample at each point of all axes but that of the components."""
    renamed = "pc" in getattr(values, "dims", ())  # where the samples have a `component`
    by_name_alone = Labels((0,), ("pc" if renamed else COMPONENT,))
    return counted(open_source(values, Request(expected=by_name_alone), "the scores"))


def _columns_of(source: Source, pca: StreamingPCA | None) -> dict[int, int]:
    """The column of each component that some scores hold."""
    width, dims, names = source.shape[1], source.features.dims, source.feature_names
    columns: Sequence[int] = range(width)
    coordinate = source.features.coordinate(dims[0]) if dims in COMPONENT_AXES else None
    headed = [at for at in columns if names is not None and re.fullmatch(r"PC\d+", names[at])]
    if names is not None and headed:  # a table, whose other columns are ids
        columns, numbers = headed, [int(name[2:]) - 1 for name in names[headed]]
    elif coordinate is not None:
        numbers = coordinate.load().tolist()
    elif pca is None or pca.n_components_ == width:
        numbers = list(columns)
    else:
        raise DataError(
            f"{source.name} has {width} columns, but the model has {pca.n_components_} components"
        )
    limit = math.inf if pca is None else pca.n_components_
    if len({at for at in numbers if isinstance(at, int) and 0 <= at < limit}) < len(numbers):
        raise DataError(
            f"the scores have the components {shortened(numbers, 60)}; these must be distinct "
            f"indices, from 0{'' if pca is None else f' to {limit - 1}'}"
        )
    return dict(zip(numbers, columns, strict=True))


def _pieces(source: Source, columns: list[int]) -> Iterator[tuple[slice, Array]]:
    def pick(block: blocks.Block, space: object) -> Array:
        return blocks.to_dense(block.data[:, columns])

    function = RowFunction(pick, len(columns), RowScan, "points", len(columns))
    for rows in row_slices(source.shape[0], ROWS_AT_ONCE):
        values = map_rows(function, source.select(rows), RunOptions(progress=False), None)
        yield rows, np.asarray(values, np.float64)


def _stored_grid(parts: Sequence[Labels]) -> Labels:
    """The axes of all the stored samples of a stack of files."""
    first = parts[0]
    if len(parts) == 1:
        return first
    alike = first.dims and all(part.shape[1:] == first.shape[1:] for part in parts)
    along = concatenated([part.part([0]) for part in parts] if alike else parts)
    coords = [
        replace(each, attrs=own.attrs)  # for the units and the calendar
        for each in along.coords
        if (own := first.coordinate(each.name))
    ]
    rest = first.part(range(1, len(first.dims)) if alike else ())
    return Labels(along.shape + rest.shape, along.dims + rest.dims, (*coords, *rest.coords))


class Scores:
    """Some scores. Their samples are described by `data` if it is given, or by their own labels."""

    def __init__(self, values: Data, pca: StreamingPCA | None, data: Data = None) -> None:
        self.source = self.samples = _open(values)
        self.count: int = self.source.shape[0]
        self.columns = _columns_of(self.source, pca)
        if not self.count:
            raise DataError(f"{self.source.name} has no rows to draw")
        rows = None
        if data is not None:
            expected = None if pca is None else pca._seen.features.labels
            self.samples = counted(open_source(data, Request(expected=expected), "data"))
            rows = align(self.samples.row_labels(), self.source.row_labels(), "data", "samples")
            if rows is None and self.samples.shape[0] != self.count:
                raise DataError(
                    f"data has {self.samples.shape[0]:,} samples, but there are scores of "
                    f"{self.count:,}; give streampca.open(...) with the selection that was "
                    "transformed"
                )
        if rows is not None or self.samples.chosen is not None:
            rows = self.samples.rows_in_order()[slice(None) if rows is None else rows]
        self.stored_rows = rows  # behind each row of scores; None if they simply count

    def paths(self) -> list[str]:
        return [*self.source.paths(), *self.samples.paths()]

    def layout(self) -> tuple[Labels, Array | None]:
        """The samples' axes, and each row's flat position on them unless the rows simply count."""
        grid = _stored_grid(self.samples.sample_labels)
        if self.stored_rows is None or sum(size > 1 for size in grid.shape) > 1:
            return grid, self.stored_rows
        return grid.at(self.stored_rows), None

    def pieces(self, components: Sequence[int]) -> Iterator[tuple[slice, Array]]:
        """Each run of rows, and its scores on some components."""
        return _pieces(self.source, [self.columns[at] for at in components])

    def _named(self, name: str, option: str) -> Array:
        """For each stored row. A feature, such as a gene, takes a pass over the data."""
        source, names = self.samples, self.samples.feature_names
        if names is None or name not in names:
            try:
                return values_beside(name, source, name=option)
            except OptionError as error:
                if source is not self.source:
                    raise
                raise OptionError(f"{error}. For a column of the data, give data=") from None
        column = positions([names], [np.array([name], object)], source.name, "features").tolist()
        values = np.full(source.stored_rows, np.nan)
        values[source.rows_in_order()] = np.concatenate(
            [v[:, 0] for _, v in _pieces(source, column)]
        )
        return values

    def beside(self, column: Data, option: str) -> Array:
        """A side column's value for each row."""
        if isinstance(column, str):
            values = self._named(column, option)
            return values if self.stored_rows is None else values[self.stored_rows]
        given = labelled(column)
        for source in (self.source, self.samples):
            if source is not self.source and self.stored_rows is not None:
                source = source.with_rows(self.stored_rows)
            if (rows := align(given.labels, source.row_labels(), option, "samples")) is not None:
                return given.values.ravel()[rows]
        shapes = (self.count,), self.source.sample_shape, self.samples.sample_shape
        if given.values.shape not in shapes or given.values.size != self.count:
            raise DataError(
                f"{option} has shape {given.values.shape}, but there are {self.count} samples"
            )
        return given.values.ravel()
