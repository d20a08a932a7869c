"""HDF5 files that carry a checksum of all their bytes, which is checked before HDF5 sees any.

HDF5 trusts its own metadata, so one flipped bit there can make it hang or crash. The seal is a line
of text in the user block, which every HDF5 reader skips.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from ..atomic import new_hdf5, replacing

if TYPE_CHECKING:
    import h5py

USER_BLOCK = 512
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def _seal(handle: BinaryIO, kind: str) -> bytes:
    handle.seek(USER_BLOCK)
    checksum = 0
    while piece := handle.read(2**20):
        checksum = zlib.crc32(piece, checksum)
    return f"{kind} crc32 {checksum:08x}\n".encode().ljust(USER_BLOCK, b"\0")


def user_block(path: Path) -> bytes:
    with open(path, "rb") as handle:
        return handle.read(USER_BLOCK)


@contextmanager
def writing_sealed(target: Path, kind: str) -> Iterator[h5py.File]:
    """A new HDF5 file, which is sealed and replaces `target` if the block ends without an error."""
    with replacing(target, durable=True) as draft:
        with new_hdf5(draft, USER_BLOCK) as file:
            yield file
        with open(draft, "rb+") as handle:
            seal = _seal(handle, kind)
            handle.seek(0)
            handle.write(seal)


@contextmanager
def reading_sealed(path: Path, kind: str) -> Iterator[h5py.File]:
    """The open file, or a `ValueError` if its seal does not hold.

    Format 1 has no user block, so it begins with HDF5's signature. No few flipped bits make a
    sealed file begin that way.
    """
    import h5py

    with open(path, "rb") as handle:  # opened once, in case the file is replaced meanwhile
        head = handle.read(USER_BLOCK)
        if not head.startswith(HDF5_SIGNATURE) and head != _seal(handle, kind):
            raise ValueError("it lacks its checksum, or has changed since it was written")
        with h5py.File(handle, "r") as file:
            yield file
