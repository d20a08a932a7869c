"""What a convention finds, and the look-ups that all of them share."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DataError, NotFoundError, listing
from ..storage.arrays import StoredArray
from ..storage.nodes import Node
from ..storage.sparse import SparsePart
from .labels import Coordinate


class DatasetNotFoundError(NotFoundError, ValueError, KeyError):
    """The file has no array of that name."""

    __str__ = Exception.__str__


def is_sparse_group(node: Node) -> bool:
    return node.shape is None and all(map(node.child, ("indptr", "indices", "data")))


def shape_of(node: Node) -> tuple[int, ...]:
    if node.shape is not None:
        return node.shape
    given = [node.attr("shape"), node.attr("h5sparse_shape")]
    if stored := node.child("shape"):
        given.append(stored.array().read_all())
    return next((tuple(map(int, shape)) for shape in given if shape is not None), ())


def matrices(node: Node, depth: int = 12) -> Iterator[Node]:
    """The numeric arrays and sparse matrices in a tree."""
    if node.is_numeric or is_sparse_group(node):
        yield node
    elif depth:
        for child in node.children():
            yield from matrices(child, depth - 1)


def catalogue(nodes: Sequence[Node]) -> str:
    ranked = sorted(nodes, key=lambda node: len(shape_of(node)) < 2)
    return listing((f"{node.path!r} {shape_of(node)}" for node in ranked), 30) or "no numeric array"


def lookup(root: Node, dataset: str) -> Node:
    if node := root.get(dataset):
        return node
    raise DatasetNotFoundError(
        f"{root.name} has no dataset {dataset!r}; it has {catalogue(list(matrices(root)))}"
    )


def only(root: Node, candidates: Sequence[Node], shown: str = "") -> Node:
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        found = listing(f"{n.path!r} ({n.dtype})" for n in root.walk() if n.shape is not None)
        raise DataError(
            f"{root.name} holds no array of real numbers" + (f", only {found}" if found else "")
        )
    shown = shown or catalogue(candidates)
    raise DataError(f"{root.name} holds several arrays; choose one with dataset=: {shown}")


def arrays(group: Node, *names: str) -> list[StoredArray]:
    return [lookup(group, name).array() for name in names]


def matrix(node: Node) -> StoredArray | SparsePart:
    """A dense array, or a sparse group as AnnData and h5sparse write it."""
    if not is_sparse_group(node):
        return node.array()
    shape = shape_of(node)
    data, indices, indptr = arrays(node, "data", "indices", "indptr")
    layout = (node.text("encoding-type") or node.text("h5sparse_format") or node.text("format"))[:3]
    sizes = dict(zip(("csr", "csc"), shape, strict=False))
    layouts = [layout] if layout in sizes else [k for k in sizes if indptr.shape == (sizes[k] + 1,)]
    if len(shape) != 2 or len(layouts) != 1:
        raise DataError(
            f"{node.name} is a sparse group that does not say its shape, or whether it is CSR or "
            "CSC; give it the attributes 'shape' and 'format'"
        )
    return SparsePart(node.name, (shape[0], shape[1]), layouts == ["csr"], data, indices, indptr)


def index(dim: str, size: int, *candidates: Node | None) -> list[Coordinate]:
    """The first of some arrays that can label an axis, as a list of one or none."""
    fitting = [node for node in candidates if node and node.shape == (size,)]
    return [Coordinate(dim, (dim,), node.array()) for node in fitting[:1]]


def is_true(value: ArrayLike | None) -> bool:
    return value is not None and bool(np.all(value))
