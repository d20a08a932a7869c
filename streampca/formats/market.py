"""The folders in which 10x Genomics gives counts as Matrix Market text."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from ..errors import DataError, listing
from ..storage.locations import LocalLocation
from ..storage.market import Entries, MarketPart, text_file
from .cells import DIMS, of_type
from .item import Item
from .labels import Coordinate
from .variable import Variable

_MATRIX = re.compile(r"(.*)matrix\.mtx(?:\.gz)?")


def _beside(folder: Path, prefix: str, *names: str) -> Path | None:
    paths = (folder / f"{prefix}{name}{suffix}" for name in names for suffix in (".gz", ""))
    return next(filter(Path.exists, paths), None)


def _fields(path: Path, count: int) -> np.ndarray:
    """A table of text, as an array for each column."""
    with text_file(str(path)) as file:
        table = np.loadtxt(file, object, None, "\t", ndmin=2, encoding="utf-8")
    if len(table) != count:
        raise DataError(f"{path} has {len(table):,} lines, but its matrix needs {count:,}")
    return table.T


def _made_unique(names: np.ndarray) -> np.ndarray:
    """Repeats get "-1", "-2" and so on, as scanpy gives them."""
    taken, seen, unique = set(names), Counter[str](), names.copy()
    for at, name in enumerate(names):
        if seen[name]:
            while f"{name}-{seen[name]}" in taken:
                seen[name] += 1
            unique[at] = f"{name}-{seen[name]}"
            taken.add(unique[at])
        seen[name] += 1
    return unique


class TenxFolder:
    """Given as the folder or, where several share it under prefixes, as the matrix file."""

    def find(self, item: Item) -> Variable | None:
        if not isinstance(item.data, LocalLocation):
            return None
        path = Path(item.data.path)
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        matrices = {match[1]: file for file in files if (match := _MATRIX.fullmatch(file.name))}
        if len(matrices) > 1:
            raise DataError(
                f"{path} holds several matrices: {listing(m.name for m in matrices.values())}. "
                "Give the path of one, or stack them with a glob such as '*matrix.mtx.gz'"
            )
        if not matrices:
            return None
        ((prefix, matrix),) = matrices.items()
        barcodes = _beside(matrix.parent, prefix, "barcodes.tsv")
        genes = _beside(matrix.parent, prefix, "features.tsv", "genes.tsv")
        if not (barcodes and genes):
            raise DataError(
                f"{matrix} needs {prefix}barcodes.tsv and {prefix}features.tsv (or genes.tsv) "
                "beside it. For a matrix on its own, use scipy.io.mmread"
            )
        part = MarketPart(Entries(LocalLocation(str(matrix))))
        cells, table = _fields(barcodes, part.shape[0])[0], _fields(genes, part.shape[1])
        columns = of_type(table[2:3].ravel(), item.dataset, item.name)
        kept = slice(None) if columns is None else columns
        names = _made_unique(table[min(1, len(table) - 1)])[kept]
        coords = [Coordinate("obs", ("obs",), cells), Coordinate("var", ("var",), names)]
        ids = [Coordinate("gene_ids", ("var",), table[0][kept])]
        others = str(barcodes), str(genes)
        return Variable(part, DIMS, (0,), coords, ids, files=others, columns=columns)
