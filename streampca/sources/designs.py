"""`groups` and `covariates`: from what a user gives to side columns of numbers."""

import sys
from dataclasses import replace
from datetime import UTC, date, datetime

import numpy as np

from ..errors import DataError, OptionError, listing
from ..formats.foreign import is_a
from ..kernels.effects import Design
from ..kernels.effects import group_codes as group_codes
from ..options import DEFAULT_RUN, Data, ModelOptions, ReadOptions, RunOptions
from .building import Request, names_in
from .lazy import counted
from .opening import open_source
from .scans import RowScan
from .selections import as_array
from .side_columns import SideColumn
from .source import Source

Array = np.ndarray


def side_names(run: RunOptions, *more: Data) -> tuple[str, ...]:
    """The names by which a call gives side columns. A list of groups is data, even if text."""
    if run is DEFAULT_RUN and not more:  # which spares a small batch a tenth of its time
        return ()
    single = (run.sample_weight, run.groups, *more)
    return names_in([each for each in single if isinstance(each, str)], run.covariates)


def with_options(run: RunOptions, options: ModelOptions) -> RunOptions:
    """For a new model: the call's groups and covariates, or else the model's."""
    if options.groups is None and options.covariates is None:
        return run
    unset = (name for name in ("groups", "covariates") if getattr(run, name) is None)
    return replace(run, **{name: getattr(options, name) for name in unset})


def with_design(run: RunOptions, design: Design | None) -> RunOptions:
    """For a fitted model: the call's groups and covariates, or else the columns that it named."""
    groups, covariates, named = design or Design()
    has = {"groups": groups is not None, "covariates": bool(covariates)}
    for name, names in (("groups", groups), ("covariates", named and covariates)):
        if getattr(run, name) is not None:
            if not has[name]:
                raise OptionError(f"{name} is given, but the model was fitted without any")
        elif names:
            run = replace(run, **{name: names})
        elif has[name]:
            raise OptionError(
                f"the model was fitted with {name} as data; pass these samples' {name}="
            )
    return run


def _pieces(covariates: Data, rows: int | None) -> list[tuple[str, Data]]:
    """Each covariate, or array of them, with its label if it has one."""
    if covariates is None:
        return []
    if hasattr(covariates, "columns") and not isinstance(covariates, Source):  # a frame
        names = getattr(covariates, "column_names", covariates.columns)
        return [(str(name), covariates[name]) for name in names]
    if not isinstance(covariates, list | tuple):
        covariates = [covariates]
    elif covariates and not names_in(covariates):
        nested_rows = isinstance(covariates[0], list | tuple) and len(covariates) == rows
        covariates = [covariates] if nested_rows or not np.ndim(covariates[0]) else covariates
    labels = (each if isinstance(each, str) else getattr(each, "name", "") for each in covariates)
    return [(a if isinstance(a, str) else "", b) for a, b in zip(labels, covariates, strict=True)]


def _instant(time: Data) -> np.datetime64:
    """Of a date that is an object, as zoned ones are. A model's calendar counts from its 1970."""
    if is_a(time, "cftime", "datetime"):
        count = sys.modules["cftime"].date2num(time, "microseconds since 1970-01-01")
        return np.datetime64(int(count), "us")
    if not isinstance(time, date) or time != time:
        return np.datetime64("NaT", "us")
    if isinstance(time, datetime) and time.tzinfo:
        time = time.astimezone(UTC).replace(tzinfo=None)
    return np.datetime64(time, "us")


def _numbers(values: Array, label: str) -> Array:
    """Times count in days."""
    if values.dtype == object and not all(np.isnat(_instant(v)) for v in values.flat[:100]):
        values = np.array(list(map(_instant, values.flat))).reshape(values.shape)
    if values.dtype.kind in "mM":
        spans = values - np.datetime64(0, "D") if values.dtype.kind == "M" else values
        return spans / np.timedelta64(1, "D")
    try:
        if not any(isinstance(each, str) for each in values.flat[:100]):
            return values.astype(np.float64, copy=False)
    except TypeError, ValueError:
        pass
    raise DataError(
        f"the covariate{label and f' {label!r}'} holds no numbers or times, but values such as "
        f"{values.flat[0]!r}; give categories as `groups`"
    )


class DesignColumns:
    """Adds groups and covariates to the scan of a whole source, or of each batch in turn.

    `design` and `levels` are those of a fitted model, to which only a fit may add groups.
    """

    def __init__(
        self,
        run: RunOptions,
        reading: ReadOptions,
        first: Source,
        whole: bool,
        design: Design | None = None,
        levels: Array | None = None,
        fitting: bool = True,
    ) -> None:
        self.design, self.levels, self.fitting = design, levels, fitting
        self.groups = None
        if run.groups is not None:
            self.groups = SideColumn(run.groups, first, reading, "groups", whole)
        self.covariates = [
            (label, SideColumn(data, first, reading, "covariates", whole))
            for label, data in _pieces(run.covariates, first.stored_rows)
        ]

    def attach(self, scan: RowScan) -> RowScan:
        if not (self.groups or self.covariates):
            return scan
        source = counted(scan.source)
        labels: tuple[str, ...] = ()
        columns = {"groups": self._codes(self.groups, source)} if self.groups else {}
        if self.covariates:
            columns["covariates"], labels = self._covariates(source)
        named = all(column.named for _, column in self.covariates)
        self.design = self.design or Design(
            self.groups.named if self.groups else None, labels, named
        )
        sides = {name: open_source(values, Request(), name) for name, values in columns.items()}
        sides = {**sides, **scan.sides}  # before "y", which widens the block
        return replace(scan, source=source, sides=sides, design=self.design, levels=self.levels)

    def _codes(self, groups: SideColumn, source: Source) -> Array:
        values = groups.beside(source)
        if values.shape[1] != 1:
            raise DataError(f"groups has shape {values.shape}; it needs one label for each sample")
        rows = slice(None) if source.chosen is None else as_array(source.chosen)
        codes = np.full(values.shape, -1, np.int32)
        codes[rows, 0], levels = group_codes(values[rows, 0], self.levels)
        if self.levels is not None and len(levels) > len(self.levels) and not self.fitting:
            seen, unseen = (
                map(repr, each.tolist()) for each in np.split(levels, [len(self.levels)])
            )
            raise DataError(
                f"{source.name} has groups that the model has not seen: {listing(unseen)}. "
                f"It knows {listing(seen)}; leave the others out with `samples`"
            )
        self.levels = levels
        return codes

    def _covariates(self, source: Source) -> tuple[Array, tuple[str, ...]]:
        pieces = [_numbers(column.beside(source), label) for label, column in self.covariates]
        labels: tuple[str, ...] = ()
        for (label, _), piece in zip(self.covariates, pieces, strict=True):
            labels += (label,) if piece.shape[1] == 1 else ("",) * piece.shape[1]
        values = pieces[0] if len(pieces) == 1 else np.hstack(pieces)
        wanted = self.design.covariates if self.design else labels
        by_label = len(labels) > 1 and all(labels + wanted) and labels != wanted
        if len(wanted) != len(labels) or (by_label and sorted(labels) != sorted(wanted)):
            raise DataError(f"the covariates are {labels}, but the model's are {wanted}")
        return values[:, list(map(labels.index, wanted))] if by_label else values, wanted

    def finish(self) -> None:
        """After the last batch, check that no column has rows left over."""
        for column in filter(None, (self.groups, *(column for _, column in self.covariates))):
            column.finish()
