"""Every error derives from `StreamPCAError` and from the builtin that a caller would catch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any


class StreamPCAError(Exception):
    """Base class of everything that streampca raises."""


class OptionError(StreamPCAError, ValueError):
    """An option is invalid, alone or together with the others or the data."""


class UnknownOptionError(OptionError, TypeError):
    """A keyword is not an option of this call."""


class DataError(StreamPCAError, ValueError):
    """The data has a shape or a value that cannot be used."""


class GapError(DataError):
    """The data has scattered missing values, and `missing` does not deal with them."""


class UnsupportedDataError(DataError, TypeError):
    """The data is of a type or format that streampca does not read."""


class NotFoundError(StreamPCAError, FileNotFoundError):
    """A path does not exist."""


class ReadError(StreamPCAError, OSError, ValueError):
    """Stored data is damaged, changed while it was read, or could not be fetched."""


class WriteError(StreamPCAError, OSError):
    """An output could not be written."""


class OutputExistsError(StreamPCAError, FileExistsError, ValueError):
    """Writing would replace data that may not be replaced."""


class MemoryLimitError(StreamPCAError, MemoryError):
    """The job does not fit under the memory ceiling.

    Attributes
    ----------
    needed : int
        The bytes that it takes.
    """

    needed: int = 0


class MissingExtraError(StreamPCAError, ImportError):
    """An optional dependency is not installed."""


class NotFittedError(StreamPCAError, ValueError, AttributeError):
    """A result was read before the model had seen enough rows."""


class PrecisionError(StreamPCAError, ValueError):
    """The rounding that a model carries puts a requested variance in doubt."""


class ConvergenceError(StreamPCAError, RuntimeError):
    """The Krylov solver ran out of passes.

    Attributes
    ----------
    model : StreamingPCA
        The best model so far.
    """

    model: Any = None


@contextmanager
def needing(packages: str, purpose: str) -> Iterator[None]:
    """Around the import of optional packages: if it fails, say how to install them."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(f"{purpose}; run `pip install {packages}`") from error


def listing(items: Iterable[object], limit: int = 10) -> str:
    """The first few items, for a message."""
    head = [str(item) for item in islice(items, limit + 1)]
    return ", ".join(head[:limit]) + (", ..." if len(head) > limit else "")
