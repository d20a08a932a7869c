"""The tree of groups and arrays in a file, as the conventions see it whatever the storage."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import DataError, ReadError, listing
from .arrays import StoredArray

_MAY_HOLD_DATA = ("", "NXroot", "NXentry", "NXsubentry")


class LostLinkError(ReadError):
    """A link cannot be followed. That is no absence, since it may be the array that is meant."""


class Node(ABC):
    """A group, or an array if `shape` is not None. Valid while its file is open."""

    file: str  # for messages
    path: str  # from the root, without a leading slash
    shape: tuple[int, ...] | None = None
    dtype: np.dtype = np.dtype(object)

    @abstractmethod
    def attr(self, name: str) -> Any:
        """An attribute as stored, or None."""

    def keys(self) -> list[str]:
        return []

    def child(self, key: str) -> Node | None:
        return None

    def array(self) -> StoredArray:
        raise DataError(f"{self.name} is a group, not an array; it holds {listing(self.keys())}")

    @cached_property
    def dims(self) -> tuple[str, ...] | None:
        """The names of an array's axes, where the storage records them."""
        return None

    @property
    def name(self) -> str:
        return f"{self.file}:{self.path}" if self.path else self.file

    @property
    def key(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def is_numeric(self) -> bool:
        return self.shape is not None and self.dtype.kind in "biuf"

    def texts(self, name: str) -> list[str]:
        """An attribute as a list of text, whether it is stored as one item or several."""
        value = self.attr(name)
        return [] if value is None else list(as_text(np.ravel(np.asarray(value, object))))

    def text(self, name: str) -> str:
        """An attribute as text, or "" if there is none."""
        return " ".join(self.texts(name))

    def get(self, path: str) -> Node | None:
        node: Node | None = self
        for key in filter(None, path.split("/")):
            node = node.child(key) if node else None
        return node

    def children(self) -> Iterator[Node]:
        return filter(None, map(self.child, self.keys()))

    def walk(self, depth: int = 12) -> Iterator[Node]:
        """This node and all below it. The depth limit ends cycles of links."""
        yield self
        for key in self.keys() if depth else ():
            # NeXus files are often copied without the masks and logs that they link to.
            with suppress(*[LostLinkError] * (self.text("NX_class") not in _MAY_HOLD_DATA)):
                child = self.child(key)
                yield from child.walk(depth - 1) if child else ()

    def below(self, key: str) -> str:
        return f"{self.path}/{key}".lstrip("/")


def as_text(values: np.ndarray) -> np.ndarray:
    """An object array of `str`, from bytes or anything else."""
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.flat]
    return np.array(texts, object).reshape(values.shape)


class Leaf(Node):
    """An array that is already described, or a flat group of such."""

    def __init__(self, file: str, path: str = "", array: StoredArray | None = None) -> None:
        self.file, self.path, self._array = file, path, array
        self.attrs: dict[str, object] = {}
        self.members: dict[str, Node] = {}
        if array:
            self.shape, self.dtype = array.shape, array.dtype

    def attr(self, name: str) -> object:
        return self.attrs.get(name)

    def keys(self) -> list[str]:
        return list(self.members)

    def child(self, key: str) -> Node | None:
        return self.members.get(key)

    def array(self) -> StoredArray:
        return self._array or super().array()
