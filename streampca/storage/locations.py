"""Where bytes live: on a local disk, or in a zip archive. `remote.py` adds URLs."""

import io
import operator
import os
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO

import numpy as np

from ..errors import NotFoundError, ReadError
from ..kernels.workspace import Workspace

Bytes = np.ndarray  # of uint8
Stamp = tuple[int | None, object]  # a file's size, and whatever else changes when it does


class Location(ABC):
    """A file or folder. Small, picklable, and never open between calls.

    Only true absence raises `FileNotFoundError`: any other failure is a `ReadError`.
    """

    remote = False
    portable = True  # whether another process can use it
    listable = True  # whether `stamps_below` can find the files in it
    seekable = True  # whether reading a range of a file in it costs only that range

    @property
    @abstractmethod
    def name(self) -> str:
        """For messages: free of credentials."""

    @abstractmethod
    def child(self, key: str) -> Location: ...

    @abstractmethod
    def read(
        self, start: int = 0, size: int | None = None, space: Workspace | None = None
    ) -> Bytes:
        """Up to `size` bytes, perhaps in a buffer of `space`. `start` < 0 counts from the end."""

    @abstractmethod
    def children(self) -> list[str]: ...

    @abstractmethod
    def stamp(self) -> Stamp: ...

    def stamps_below(self) -> Iterator[object]:
        """What changes when any file in this folder does, as far as that can be known."""
        yield from ()

    def exists(self) -> bool:
        try:
            self.stamp()
        except FileNotFoundError:
            return False
        return True

    def read_runs(self, starts: Sequence[int], out: Bytes) -> None:
        """Fill each row of `out` from its position in the file."""
        for start, run in zip(starts, out, strict=True):
            run[:] = self.read_exactly(start, len(run))

    def read_exactly(self, start: int, size: int) -> Bytes:
        if len(data := self.read(start, size)) < size:
            raise self.truncated(max(start, 0) + size)
        return data

    def truncated(self, end: int) -> ReadError:
        return ReadError(f"{self.name} is truncated: it ends before byte {end}")

    def absent(self) -> NotFoundError:
        return NotFoundError(f"{self.name} does not exist")

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(frozen=True, repr=False)
class LocalLocation(Location):
    path: str  # absolute, so that it means the same in every process

    @property
    def name(self) -> str:
        return self.path

    def child(self, key: str) -> LocalLocation:
        return LocalLocation(f"{self.path}/{key}")

    def _failure(self, error: OSError) -> OSError:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            return ReadError(f"{self.path} cannot be read: {error.strerror}")
        if os.path.islink(self.path):  # as git-annex and DVC leave content that was not fetched
            return ReadError(f"{self.path} is a link to {os.readlink(self.path)}, which is missing")
        return self.absent()

    def read(
        self, start: int = 0, size: int | None = None, space: Workspace | None = None
    ) -> Bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                start, size = _clamped(start, size, file.seek(0, os.SEEK_END))
                if space is None:
                    return _fill(file, start, np.empty(size, np.uint8))
                # Asking for a little more spares a new buffer for each slightly larger chunk.
                out = space.buffer("stored", [(size | 0xFFFF) + 1], np.uint8)
                return _fill(file, start, out[:size])
        except OSError as error:
            raise self._failure(error) from None

    def read_runs(self, starts: Sequence[int], out: Bytes) -> None:
        try:
            with open(self.path, "rb", buffering=0) as file:
                runs = zip(starts, out, strict=True)
                short = [start for start, run in runs if len(_fill(file, start, run)) < len(run)]
        except OSError as error:
            raise self._failure(error) from None
        if short:
            raise self.truncated(short[0] + out.shape[1])

    def children(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def stamp(self) -> tuple[int, int]:
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._failure(error) from None
        return status.st_size, status.st_mtime_ns

    def stamps_below(self) -> Iterator[object]:
        for folder, folders, names in os.walk(self.path):
            folders.sort()
            for name in sorted(names):
                yield name, LocalLocation(os.path.join(folder, name)).stamp()


def _clamped(start: int, size: int | None, length: int) -> tuple[int, int]:
    """The start and size of the part of a range that lies in a file of this length."""
    start = max(0, length + start) if start < 0 else min(start, length)
    return start, length - start if size is None else min(size, length - start)


def _fill(file: io.FileIO, start: int, out: Bytes) -> Bytes:
    """As much of `out`, filled, as the file had."""
    file.seek(start)
    done = file.readinto(out.data)
    while done < len(out) and (count := file.readinto(out[done:].data)):
        done += count
    return out[:done]


# What is kept of a `ZipInfo`, since the directory travels with every task.
_member = operator.attrgetter("header_offset", "compress_size", "file_size", "compress_type", "CRC")


@dataclass(frozen=True, repr=False, eq=False)
class ZipLocation(Location):
    """A member or folder of a zip. The directory is read once; members are then read by range."""

    archive: Location
    members: dict[str, tuple[int, int, int, int, int]] = field(repr=False)
    key: str = ""

    @classmethod
    def of(cls, archive: Location, file: str | BinaryIO, markers: Sequence[str]) -> ZipLocation:
        """The innermost folder that holds every member whose base name is one of `markers`."""
        try:
            with zipfile.ZipFile(file) as opened:
                entries = opened.infolist()
        except (zipfile.BadZipFile, ValueError) as error:  # fsspec's, for a seek before 0
            raise ReadError(f"{archive.name} is a truncated or damaged zip: {error}") from None
        # Where a name repeats, the last entry is the one in force.
        files = (e for e in entries if not e.is_dir() and not e.filename.startswith("__MACOSX/"))
        members = {entry.filename: _member(entry) for entry in files}
        marked = [name for name in members if name.rpartition("/")[2] in markers]
        return cls(archive, members, os.path.commonprefix(marked).rpartition("/")[0])

    @property
    def remote(self) -> bool:  # type: ignore[override]
        return self.archive.remote

    @property
    def seekable(self) -> bool:  # type: ignore[override]
        members = (self.members[name] for name in self._below())
        return all(method == zipfile.ZIP_STORED for *_, method, _ in members)

    def _below(self) -> Iterator[str]:
        prefix = f"{self.key}/".lstrip("/")
        return (name for name in self.members if name.startswith(prefix))

    @property
    def name(self) -> str:
        return f"{self.archive.name}/{self.key}".rstrip("/")

    def child(self, key: str) -> ZipLocation:
        return replace(self, key=f"{self.key}/{key}".lstrip("/"))

    def exists(self) -> bool:
        return self.key in self.members

    def read(
        self, start: int = 0, size: int | None = None, space: Workspace | None = None
    ) -> Bytes:
        import imagecodecs

        if not self.exists():
            raise self.absent()
        header, stored, length, method, checksum = self.members[self.key]
        sizes = self.archive.read_exactly(header + 26, 4)
        body = header + 30 + sum(struct.unpack("<HH", sizes.tobytes()))
        start, size = _clamped(start, size, length)
        if method == zipfile.ZIP_STORED and size < length:
            return self.archive.read(body + start, size, space)
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ReadError(f"{self.name} uses zip method {method}; unzip the archive first")
        data = self.archive.read(body, stored, space)
        try:
            if start + size < length:  # only as far as needed, so that a bomb stays small
                head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data.data, start + size + 1)
                return np.frombuffer(head, np.uint8)[start : start + size]
            if method == zipfile.ZIP_DEFLATED:
                data = imagecodecs.deflate_decode(data, raw=True, out=np.empty(length, np.uint8))
        except (RuntimeError, zlib.error) as error:
            raise ReadError(f"{self.name} is damaged: {error}") from None
        if imagecodecs.deflate_crc32(data) != checksum:
            raise ReadError(f"{self.name} is damaged: it fails the zip's checksum")
        return data[start : start + size]

    def children(self) -> list[str]:
        below = (name.removeprefix(f"{self.key}/") for name in self._below())
        return sorted({name.partition("/")[0] for name in below})

    def stamp(self) -> Stamp:
        return self.archive.stamp()
