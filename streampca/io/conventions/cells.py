"""Single-cell formats: AnnData (old and new), 10x Genomics and loom."""

from ..arrays import Columns
from ..labels import Coordinate
from ..nodes import Node
from ..sparse_parts import SparsePart
from .tables import Table, arrays, index, is_sparse_group, lookup, matrices, matrix, only, shape_of

DIMS = ("obs", "var")


def _frame(node: Node | None, dim: str, size: int) -> tuple[list[Coordinate], list[Coordinate]]:
    """The index and the boolean columns of `obs` or `var`."""
    if node is None:
        return [], []
    if node.dtype.names:  # before AnnData 0.7, one compound array with the index first
        table, fields = node.array(), node.dtype.names
        flags = [
            Coordinate(f, (dim,), table, member=f) for f in fields if node.dtype[f].kind == "b"
        ]
        return [Coordinate(dim, (dim,), table, member=fields[0])], flags
    key = node.text("_index") or "_index"
    names = index(dim, size, node.child(key), node.get(f"{key}/values"))
    if codes := node.get(f"{key}/codes"):
        levels = node.get(f"{key}/categories/values") or lookup(node, f"{key}/categories")
        names = [Coordinate(dim, (dim,), codes.array(), categories=levels.array())]
    order = node.attr("column-order")
    keys = (
        node.keys()
        if order is None
        else [k.decode() if isinstance(k, bytes) else str(k) for k in order]
    )
    columns = {
        key: (column.child("values") or column) for key in keys if (column := node.child(key))
    }
    flags = [
        Coordinate(key, (dim,), c.array()) for key, c in columns.items() if c.dtype.kind == "b"
    ]
    return names, flags


def anndata(root: Node, dataset: str | None) -> Table | None:
    if not (root.text("encoding-type") == "anndata" or (root.child("obs") and root.child("var"))):
        return None
    if root.child("obs") and lookup(root, "obs").is_numeric:
        return None
    if dataset is None:
        in_slots = (
            node
            for slot in ("layers", "raw", "obsm")
            if (g := root.child(slot))
            for node in matrices(g)
        )
        dataset = (
            "X"
            if root.child("X")
            else only(root, [n for n in in_slots if len(shape_of(n)) == 2]).path
        )
    slot, _, key = dataset.replace("raw.X", "raw/X").partition("/")
    if slot not in ("X", "layers", "raw", "obsm"):
        return None
    old = root.child(slot)
    if old and old.dtype.names and key in old.dtype.names:
        values = Columns(f"{old.name}/{key}", [(old.array(), key, range(old.dtype[key].shape[0]))])
    else:
        raw = slot == "raw" and key == "X" and (root.get("raw/X") or root.child("raw.X"))
        values = matrix(raw or lookup(root, dataset))  # type: ignore[assignment]
    if len(values.shape) != 2:
        return None
    genes = {"raw": root.get("raw/var") or root.child("raw.var"), "obsm": None}.get(
        slot, root.child("var")
    )
    obs, var = (
        _frame(root.child("obs"), "obs", values.shape[0]),
        _frame(genes, "var", values.shape[1]),
    )
    return Table(values, DIMS, (0,), obs[0] + var[0], obs[1] + var[1])


def tenx(root: Node, dataset: str | None) -> Table | None:
    """Genes × cells in CSC, which is cells × genes in CSR."""
    groups = root.children() if dataset is None else filter(None, [root.get(dataset)])
    found = [group for group in groups if group.child("barcodes") and is_sparse_group(group)]
    if not found:
        return None
    group = only(root, found)
    genes, cells = shape_of(group)
    values = SparsePart(
        group.name, (cells, genes), True, *arrays(group, "data", "indices", "indptr")
    )
    names = index("var", genes, group.get("features/name"), group.child("gene_names"))
    return Table(values, DIMS, (0,), index("obs", cells, group.child("barcodes")) + names)


def loom(root: Node, dataset: str | None) -> Table | None:
    own = dataset in (None, "matrix") or str(dataset).startswith("layers/")
    if not (own and root.child("row_attrs") and root.child("col_attrs")):
        return None
    values = lookup(root, dataset or "matrix").array()
    genes = (
        root.get(f"row_attrs/{key}") for key in ("Gene", "var_names", "gene_names", "Accession")
    )
    cells = (root.get(f"col_attrs/{key}") for key in ("CellID", "obs_names", "cell_names"))
    coords = index("var", values.shape[0], *genes) + index("obs", values.shape[1], *cells)
    return Table(values, DIMS[::-1], (1,), coords)
