"""Finding the matrix in a file, its orientation and its labels, whatever the storage."""

from ..storage.nodes import Node
from . import cells, cf, instruments, matlab
from . import hdfstore as frames
from .lookup import is_sparse_group, lookup
from .variable import Variable

# Each returns None for a file, or a dataset, that is not its own.
_CONVENTIONS = (
    cells.anndata,
    cells.tenx,
    cells.loom,
    matlab.variable,
    frames.hdf_store,
    instruments.hyperspy,
    instruments.nexus,
)


def find_table(root: Node, dataset: str | None) -> Variable:
    dataset = None if dataset is None else dataset.strip("/")
    if root.shape is not None:
        return cf.variable(root, lookup(root, dataset or ""))
    for convention in _CONVENTIONS:
        if table := convention(root, dataset):
            return table
    if dataset is None and {"train", "test", "neighbors"} <= set(root.keys()):  # ann-benchmarks
        dataset = "train"
    node = lookup(root, dataset or "")
    if node.shape is None and not is_sparse_group(node):
        node = cf.only_variable(node)
    return cf.variable(root, node)
