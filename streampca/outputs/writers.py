"""The table of output files, by suffix."""

from pathlib import Path
from types import ModuleType

from ..errors import OptionError
from ..options import PathLike
from ..storage.tables import needing_tables
from . import arrays, netcdf
from .eigenvec import eigenvec
from .sinks import FileWriter, Writer


def _tables() -> ModuleType:
    with needing_tables("writing a table"):
        from . import tables
    return tables


WRITERS: dict[str, Writer] = {
    ".zarr": FileWriter(arrays.zarr_array),
    ".h5": FileWriter(arrays.hdf5),
    ".hdf5": FileWriter(arrays.hdf5),
    ".npy": FileWriter(arrays.npy),
    ".nc": FileWriter(netcdf.netcdf),
    ".eigenvec": FileWriter(eigenvec, in_order=True, beside=(".eigenval",)),
    ".parquet": FileWriter(lambda target: _tables().parquet(target), in_order=True),
    ".csv": FileWriter(lambda target: _tables().csv(target), in_order=True),
}


def writer_for(path: PathLike) -> Writer:
    if writer := WRITERS.get(Path(path).suffix.lower()):
        if Path(path).suffix.lower() in (".parquet", ".csv"):
            _tables()  # so that a missing extra shows before any pass
        return writer
    raise OptionError(f"out={Path(path).name!r} must end in one of {', '.join(WRITERS)}")
