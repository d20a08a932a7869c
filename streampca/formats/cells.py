"""Single-cell formats: AnnData (old and new), 10x Genomics and loom."""

import math
from dataclasses import replace
from numbers import Real

import numpy as np

from ..errors import DataError, UnsupportedDataError, listing
from ..storage.arrays import Columns, StoredArray
from ..storage.nodes import Node, as_text
from ..storage.sparse import SparsePart
from .labels import Coordinate
from .lookup import (
    DatasetNotFoundError,
    arrays,
    index,
    is_sparse_group,
    lookup,
    matrices,
    matrix,
    only,
    shape_of,
)
from .variable import Variable

DIMS = ("obs", "var")
_GENES = "Gene Expression"
_LOOM_GENES = ("Gene", "var_names", "gene_names", "Accession")
_LOOM_CELLS = ("CellID", "obs_names", "cell_names")


def may_be_logged(dataset: str) -> bool:
    """Whether scanpy's note of a log1p, which does not say of what, is likely to be about this."""
    slot, _, key = dataset.replace("raw.X", "raw").partition("/")
    return slot in ("X", "raw") or (slot == "layers" and "log" in key.lower())


def log_unit(base: object) -> float:
    """What turns logarithms of the base that scanpy noted into natural ones."""
    return math.log(base) if isinstance(base, Real) and base else 1.0


def _names(frame: Node | None, dim: str, size: int) -> list[Coordinate]:
    """The index of `obs` or `var`."""
    if frame is None:
        return []
    if frame.dtype.names:  # before AnnData 0.7, one compound array with the index first
        return [Coordinate(dim, (dim,), frame.array(), member=frame.dtype.names[0])]
    key = frame.text("_index") or "_index"
    if codes := frame.get(f"{key}/codes"):
        levels = frame.get(f"{key}/categories/values") or lookup(frame, f"{key}/categories")
        return [Coordinate(dim, (dim,), codes.array(), categories=levels.array())]
    return index(dim, size, frame.child(key), frame.get(f"{key}/values"))


def _columns(frame: Node | None, dim: str, uns: Node | None) -> list[Coordinate]:
    """The columns of `obs` or `var`."""
    if frame is None:
        return []
    columns = []
    if frame.dtype.names:  # before AnnData 0.7, with the categories in `uns`
        for key in frame.dtype.names[1:]:
            coded = uns.child(f"{key}_categories") if uns and frame.dtype[key].kind == "i" else None
            categories = coded.array() if coded else None
            columns.append(
                Coordinate(key, (dim,), frame.array(), member=key, categories=categories)
            )
        return columns
    for key in frame.texts("column-order") or frame.keys():
        if not (column := frame.get(key)):
            continue
        codes = column if column.shape is not None else column.child("codes")
        levels = column.get("categories/values") or column.get("categories")
        if codes:
            levels = levels or frame.get(f"__categories/{key}")  # as AnnData 0.7 kept them
            categories = levels.array() if levels else None
            columns.append(Coordinate(key, (dim,), codes.array(), categories=categories))
        elif column.child("mask"):
            values, unknown = arrays(column, "values", "mask")
            columns.append(Coordinate(key, (dim,), values, unknown=unknown))
    return columns


def _is_anndata(node: Node) -> bool:
    obs = node.child("obs")
    return bool(obs and not obs.is_numeric and node.child("var"))


def _main_matrix(adata: Node) -> str:
    """X, or else the only matrix that could stand in for it."""
    if (main := adata.child("X")) and shape_of(main):
        return "X"
    if modalities := adata.child("mod"):  # MuData
        found = [main for each in modalities.children() if (main := each.child("X"))]
    else:
        slots = filter(None, map(adata.get, ("layers", "raw/X", "obsm")))
        found = [node for slot in slots for node in matrices(slot) if len(shape_of(node)) == 2]
    return only(adata, found).path.removeprefix(adata.path).lstrip("/")


def _obsm_frame(frame: Node) -> tuple[StoredArray, list[str]]:
    names = frame.texts("column-order")
    columns = [lookup(frame, name) for name in names]
    if others := [repr(column.key) for column in columns if not column.is_numeric]:
        raise UnsupportedDataError(
            f"{frame.name} has columns that are not plain numbers: {listing(others)}"
        )
    if not columns:
        raise DataError(f"{frame.name} has no columns")
    return Columns(frame.name, [(c.array(), None, [at]) for at, c in enumerate(columns)]), names


def _slot(adata: Node, dataset: str) -> Variable | None:
    slot, _, key = dataset.replace("raw.X", "raw/X").partition("/")
    raw = slot == "raw" and key in ("", "X")
    if not (raw or slot in ("X", "layers", "obsm")):
        return None
    var = (adata.get("raw/var") or adata.child("raw.var")) if raw else adata.child("var")
    var = None if slot == "obsm" else var
    holder, coords = adata.child(slot), []
    values: StoredArray | SparsePart
    if holder and key in (holder.dtype.names or ()):  # before 0.7, obsm is a compound array
        width = holder.dtype[key].itemsize // holder.dtype[key].base.itemsize
        values = Columns(f"{holder.name}/{key}", [(holder.array(), key, range(width))])
    else:
        node = (raw and (adata.get("raw/X") or adata.child("raw.X"))) or lookup(adata, dataset)
        if slot != "X" and not (raw or key):
            return None
        if node.text("encoding-type") == "dataframe":
            values, names = _obsm_frame(node)
            coords = [Coordinate("var", ("var",), names)]
        else:
            values = matrix(node)
    if len(values.shape) != 2:
        return None
    obs = adata.child("obs")
    coords += _names(obs, "obs", values.shape[0]) + _names(var, "var", values.shape[1])
    uns = adata.child("uns")
    columns = _columns(obs, "obs", uns) + _columns(var, "var", uns)
    base = adata.get("uns/log1p/base")
    base = base.array().read_all().item() if base and base.shape == () and base.is_numeric else None
    logged = log_unit(base) if may_be_logged(dataset) and adata.get("uns/log1p") is not None else 0
    return Variable(values, DIMS, (0,), coords, columns, logged=logged)


def anndata(root: Node, dataset: str | None) -> Variable | None:
    """The AnnData may be a group on the way to `dataset`, as in MuData and SpatialData."""
    keys = dataset.split("/") if dataset else []
    for depth in range(len(keys), -1, -1):
        adata = root.get("/".join(keys[:depth]))
        if adata and _is_anndata(adata):
            inner = "/".join(keys[depth:])
            return _slot(adata, inner) if inner else anndata(adata, _main_matrix(adata))
    return None


def of_type(kinds: np.ndarray, wanted: str | None, name: str) -> np.ndarray | None:
    """Which features are of one type: by default the genes, if there are any. None means all."""
    matching = kinds == (wanted or _GENES)
    if wanted not in (None, "all") and not matching.any():
        raise DatasetNotFoundError(
            f"{name} has no features of the type {wanted!r}; "
            f"it has {listing(map(repr, [*dict.fromkeys(kinds), 'all']))}"
        )
    return np.flatnonzero(matching) if matching.any() and not matching.all() else None


def tenx(root: Node, dataset: str | None) -> Variable | None:
    """Genes × cells in CSC, which is cells × genes in CSR. `dataset` may be a type of feature."""
    named = root.get(dataset) if dataset else None
    typed = dataset is not None and not named and root.get("matrix/features/feature_type")
    groups = root.children() if dataset is None or typed else filter(None, [named])
    found = [group for group in groups if group.child("barcodes") and is_sparse_group(group)]
    if not found:
        return None
    group = only(root, found)
    genes, cells = shape_of(group)
    values = SparsePart(
        group.name, (cells, genes), True, *arrays(group, "data", "indices", "indptr")
    )
    names = index("var", genes, group.get("features/name"), group.child("gene_names"))
    node = group.get("features/feature_type")
    kinds = as_text(node.array().read_all()) if node else np.array([], object)
    if (columns := of_type(kinds, dataset if typed else None, group.name)) is not None:
        names = [replace(each, values=each.load()[columns]) for each in names]
    coords = index("obs", cells, group.child("barcodes")) + names
    return Variable(values, DIMS, (0,), coords, columns=columns)


def loom(root: Node, dataset: str | None) -> Variable | None:
    own = dataset in (None, "matrix") or str(dataset).startswith("layers/")
    if not (own and root.child("row_attrs") and root.child("col_attrs")):
        return None
    values = lookup(root, dataset or "matrix").array()
    genes = (root.get(f"row_attrs/{key}") for key in _LOOM_GENES)
    cells = (root.get(f"col_attrs/{key}") for key in _LOOM_CELLS)
    coords = index("var", values.shape[0], *genes) + index("obs", values.shape[1], *cells)
    return Variable(values, DIMS[::-1], (1,), coords)
