"""An iterable of batches, opened one at a time and read once."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral

import numpy as np

from ..errors import DataError, OptionError, listing
from ..formats.foreign_labels import labelled
from ..formats.labels import Labels
from ..options import DEFAULT_READING, Data, ReadOptions
from .alignment import Follower
from .lazy import counted
from .sel import Chooser
from .selections import are_names, as_array, sample_names
from .source import Source

# Opens a batch, given its number and the features of the first.
Opener = Callable[[Data, int, ReadOptions, Labels | None], Source]


class Feed:
    """The batches as they were given. A look at the first does not use it up."""

    def __init__(self, batches: Iterable[Data]) -> None:
        self._batches, self._read = iter(batches), False

    @cached_property
    def first(self) -> Data:
        for batch in self._batches:
            return batch
        raise DataError("the iterable has no batches; an iterator can be read only once")

    def rest(self) -> Iterator[Data]:
        if self._read:
            raise DataError(
                "these batches have been read already; an iterator can be read only once"
            )
        self._read = True
        return self._batches


@dataclass(frozen=True, eq=False, repr=False)
class Batches:
    """An iterable of batches that has been opened. It can be read only once.

    `streampca.open` returns one for an iterator. Its attributes are those of the first batch, which
    asking for them does not use up. Iterating yields each batch as a `Source`.

    Attributes
    ----------
    shape : tuple of (None, int)
        The number of samples, which is unknown, and the number of features, d.
    feature_shape : tuple of int
        The axes that were flattened into d.
    feature_names : ndarray of str, of shape (d,), or None
        The names of the features, if the first batch has them.

    See Also
    --------
    Source : Data that can be read any number of times.
    """

    feed: Feed
    opener: Opener
    options: ReadOptions = DEFAULT_READING
    choices: tuple[object, ...] = ()  # each `samples`, counted along what the last one left
    chooser: Chooser | None = None  # which knows at the end whether `sel` found all its labels

    def reopened(self, opener: Opener, options: ReadOptions) -> Batches:
        """The same batches, with further options."""
        more = () if options.samples is None else (options.samples,)
        joint = replace(replace(self.options, **options.given()), samples=None)
        return Batches(self.feed, opener, joint, self.choices + more)

    @cached_property
    def head(self) -> Source:
        """The first batch."""
        return self.opener(self.feed.first, 0, self.options, None)

    @property
    def shape(self) -> tuple[None, int]:
        return None, self.head.shape[1]

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.head.feature_shape

    @property
    def feature_names(self) -> np.ndarray | None:
        return self.head.feature_names

    def __iter__(self) -> Iterator[Source]:
        return self._sources(enumerate(self.feed.rest(), 1))

    def _sources(self, rest: Iterator[tuple[int, Data]]) -> Iterator[Source]:
        later = (self.opener(batch, at, self.options, self.head.features) for at, batch in rest)
        sources: Iterator[Source] = itertools.chain([self.head], later)
        for samples in self.choices:
            sources = _chosen(sources, samples)
        yield from sources
        if self.chooser:
            self.chooser.finish()


def _chosen(sources: Iterator[Source], samples: object) -> Iterator[Source]:
    """Each batch, with `samples` counted along the whole stream."""
    if isinstance(samples, str):
        yield from (source.select(samples) for source in sources)
        return
    given, seen = labelled(samples), 0
    if given.values.dtype == bool and given.labels.has_named_axes:
        follower, mask = Follower(given.labels, "samples"), given.values.ravel()
        for source in map(counted, sources):
            rows = np.concatenate([as_array(follower.rows_for(p)) for p in source.sample_labels])
            yield source.select(mask[rows][source.rows_in_order()])
        follower.finish()
        return
    if are_names(given.values):
        absent = set(wanted := given.values.ravel().tolist())
        for source in map(counted, sources):
            names = sample_names(source.sample_labels, wanted)[source.rows_in_order()]
            yield source.select(np.isin(names.astype(str), wanted))
            absent -= set(names)
        if absent:
            raise DataError(f"the batches lack the samples {listing(map(repr, sorted(absent)))}")
        return
    samples = samples if isinstance(samples, slice) else given.values
    for source in map(counted, sources):
        yield source.select(_within(samples, seen, source.shape[0]))
        seen += source.shape[0]
    if isinstance(samples, slice):
        return
    if len(samples) != seen if samples.dtype == bool else samples.max(initial=-1) >= seen:
        raise OptionError(f"samples does not fit the {seen} rows that the batches had")


def _counts_forwards(samples: slice) -> bool:
    bounds = (end for end in (samples.start, samples.stop, samples.step) if end is not None)
    return samples.step != 0 and all(isinstance(end, Integral) and int(end) >= 0 for end in bounds)


def _within(samples: slice | np.ndarray, start: int, count: int) -> slice | np.ndarray:
    """The part of a selection that falls on `count` rows of a stream."""
    if isinstance(samples, slice) and _counts_forwards(samples):
        rows = range(start + count)[samples]
        rows = rows[len(range(start)[samples]) :]
        return slice(rows.start - start, rows.stop - start, rows.step) if rows else slice(0, 0)
    values = np.asarray(samples)
    if values.dtype == bool:
        return values[start : start + count]
    if values.dtype.kind not in "iu" or (values < 0).any() or (np.diff(values) < 0).any():
        raise OptionError(
            "on an iterable, samples must be a mask, or count forwards from the start"
        )
    return values[values.searchsorted(start) : values.searchsorted(start + count)] - start
