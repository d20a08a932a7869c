"""Replacing a file or folder so that a crash leaves the old one or none, never a part."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import OptionError, OutputExistsError, StreamPCAError, WriteError
from ..options import PathLike
from .remote import is_url
from .zarr import METADATA_FILES

if TYPE_CHECKING:
    import h5py

NAME_LENGTH = 50  # of the part of a name that its draft repeats, within a limit of 255 bytes


def local_path(path: PathLike, option: str) -> Path:
    """Links are followed, so that what they point to is what gets replaced."""
    if not isinstance(path, str | os.PathLike) or is_url(os.fspath(path)):
        raise OptionError(f"{option} must be a path on a local or shared disk")
    return Path(os.path.expanduser(path)).resolve()


def check_target(target: Path, overwrite: bool, inputs: Iterable[str] = ()) -> None:
    for name in inputs:
        source = Path(name).resolve()
        same = source.exists() and target.exists() and source.samefile(target)
        if same or target in source.parents or source in target.parents:
            raise OutputExistsError(
                f"writing {target} would change the input {name}; choose another path"
            )
    if target.exists() and not overwrite:
        raise OutputExistsError(f"{target} exists; pass overwrite=True to replace it")
    is_store = any((target / name).exists() for name in METADATA_FILES)
    if target.is_dir() and any(target.iterdir()) and not is_store:
        raise OutputExistsError(
            f"{target} is a folder that is not a Zarr store, so it is not replaced"
        )


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def drafts_of(target: Path) -> Iterator[Path]:
    """What killed writers have left beside `target`."""
    return target.parent.glob(f".{glob.escape(target.name[:NAME_LENGTH])}.{'[0-9a-f]' * 8}.partial")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Makes the target's folder, and reports a failure of the disk as a `WriteError`."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except StreamPCAError:
        raise
    except OSError as error:
        failure = WriteError(f"{target} could not be written, and is as it was: {error}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def replacing(target: Path, durable: bool = False) -> Iterator[Path]:
    """A hidden path beside `target`, which takes its place if the block ends without an error."""
    draft = target.with_name(f".{target.name[:NAME_LENGTH]}.{uuid.uuid4().hex[:8]}.partial")
    old = draft.with_suffix(".old")
    with writing(target):
        try:
            yield draft
            if durable:
                with open(draft, "rb+") as file:
                    os.fsync(file.fileno())
            if target.exists() and (target.is_dir() or draft.is_dir()):
                target.rename(old)  # a rename replaces only a file with a file
            os.replace(draft, target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            _remove(draft)
            _remove(old)


@contextmanager
def new_hdf5(path: Path, user_block: int = 0, track_order: bool = False) -> Iterator[h5py.File]:
    """Written through a Python file, so that a full disk is a plain `OSError`."""
    import h5py

    with (
        open(path, "w+b") as handle,
        h5py.File(handle, "w", userblock_size=user_block, track_order=track_order) as file,
    ):
        yield file
