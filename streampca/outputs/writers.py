"""The table of output files, by suffix."""

from pathlib import Path

from ..errors import OptionError
from ..options import PathLike
from . import arrays, netcdf
from .eigenvec import eigenvec
from .sinks import FileWriter, Writer

WRITERS: dict[str, Writer] = {
    ".zarr": FileWriter(arrays.zarr_array),
    ".h5": FileWriter(arrays.hdf5),
    ".hdf5": FileWriter(arrays.hdf5),
    ".npy": FileWriter(arrays.npy),
    ".nc": FileWriter(netcdf.netcdf),
    ".eigenvec": FileWriter(eigenvec, in_order=True, beside=(".eigenval",)),
}


def writer_for(path: PathLike) -> Writer:
    if writer := WRITERS.get(Path(path).suffix.lower()):
        return writer
    raise OptionError(f"out={Path(path).name!r} must end in one of {', '.join(WRITERS)}")
