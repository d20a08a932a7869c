"""The table of formats. The first that recognises an item describes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..errors import UnsupportedDataError
from ..options import Data
from ..storage.nodes import Node
from . import cells, cf, hdfstore, instruments, matlab, objects
from .foreign import is_a
from .genotypes import plink, vcf_zarr
from .item import NO_ROLES, Format, Item, Roles
from .lookup import DatasetNotFoundError
from .market import TenxFolder
from .tables import finding, frames
from .variable import Variable


@dataclass(frozen=True)
class Convention:
    """A way to lay data out in a tree of Zarr, HDF5 or NetCDF."""

    describe: Callable[[Node, str | None], Variable | None]
    in_groups: bool = True

    def find(self, item: Item) -> Variable | None:
        if not item.tree:
            return None
        root, dataset = item.tree
        applies = root.shape is None or not self.in_groups
        return self.describe(root, dataset and dataset.strip("/")) if applies else None


@dataclass(frozen=True)
class Objects:
    """Another library's objects: those of some classes of a module, or else with an attribute."""

    kind: str
    describe: Callable[..., Variable]
    has_datasets: bool = False

    def find(self, item: Item) -> Variable | None:
        module, *classes = self.kind.split()
        if not (is_a(item.data, module, *classes) if classes else hasattr(item.data, self.kind)):
            return None
        if self.has_datasets:
            return self.describe(item.data, item.dataset, item.name)
        if item.dataset is not None:
            raise DatasetNotFoundError(
                f"{item.name} is a single array, so dataset={item.dataset!r} names nothing"
            )
        return self.describe(item.data, item.name)


def _refused(kind: str, remedy: str) -> Objects:
    def refuse(*_: object) -> Variable:
        raise UnsupportedDataError(remedy)

    return Objects(kind, refuse, has_datasets=True)


def find_variable(
    data: Data, dataset: str | None, name: str, roles: Roles = NO_ROLES
) -> Variable | None:
    """The array in a file or object. None for an object that is no array, such as an iterable."""
    with Item(data, dataset, name, roles) as item:
        for each in FORMATS.values():
            if found := each.find(item):
                return found
        if item.not_a_tree:
            raise item.not_a_tree
    return None


FORMATS: dict[str, Format] = {
    "NumPy": Objects("numpy ndarray", objects.numpy_array),
    "PLINK": plink.Plink(),
    "VCF-Zarr": Convention(vcf_zarr.variable),
    "Parquet, Arrow": finding.ColumnarFiles(),
    "AnnData file": Convention(cells.anndata),
    "10x": Convention(cells.tenx),
    "loom": Convention(cells.loom),
    "MATLAB": Convention(matlab.variable),
    "HDFStore": Convention(hdfstore.hdf_store),
    "HyperSpy": Convention(instruments.hyperspy),
    "NeXus": Convention(instruments.nexus),
    "CF": Convention(cf.any_array, in_groups=False),
    "10x folder": TenxFolder(),
    "CSV": finding.TextFiles(),
    "frames": finding.Frames(),
    "pandas column": Objects("pandas Series", frames.pandas_series),
    "Dask": Objects("dask.array Array", objects.dask_array),
    "Dask column": Objects("dask.dataframe Series", frames.dask_series),
    "xarray": Objects("xarray DataArray", objects.data_array),
    "xarray Dataset": Objects("xarray Dataset", objects.xarray_dataset, True),
    "AnnData": Objects("anndata AnnData", partial(objects.anndata, find=find_variable), True),
    "PyTorch": Objects("torch Tensor", objects.torch_tensor),
    "netCDF4": Objects("netCDF4 Variable", objects.netcdf_variable),
    "Raw": _refused("anndata Raw", "give the AnnData itself, with dataset='raw/X'"),
    "DataTree": _refused("xarray DataTree", "give one variable of the DataTree, as tree['a/sst']"),
    "LazyFrame": _refused("polars LazyFrame", "give a Polars LazyFrame as its .collect_batches()"),
    "SciPy": Objects("tocsr", objects.scipy_matrix),
    "array-like": Objects("__array__", objects.numpy_array),
}
