"""Replacing a file or folder so that a crash leaves the old one or none, never a part."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import OptionError, OutputExistsError, StreamPCAError, WriteError
from ..options import PathLike
from .remote import is_url
from .zarr_store import METADATA_FILES


def local_path(path: PathLike, option: str) -> Path:
    """Links are followed, so that what they point to is what gets replaced."""
    if not isinstance(path, str | os.PathLike) or is_url(os.fspath(path)):
        raise OptionError(f"{option} must be a path on a local or shared disk")
    return Path(path).expanduser().resolve()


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
    if (
        target.is_dir()
        and any(target.iterdir())
        and not any((target / name).exists() for name in METADATA_FILES)
    ):
        raise OutputExistsError(
            f"{target} is a folder that is not a Zarr store, so it is not replaced"
        )


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(target: Path, durable: bool = False) -> Iterator[Path]:
    """A hidden path beside `target`, which takes its place if the block ends without an error."""
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    old = draft.with_suffix(".old")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        if durable:
            with open(draft, "rb+") as file:
                os.fsync(file.fileno())
        if target.exists() and (target.is_dir() or draft.is_dir()):  # which rename cannot replace
            target.rename(old)
        os.replace(draft, target)
    except StreamPCAError:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        failure = WriteError(f"{target} could not be written, and is as it was: {reason}")
        failure.errno = error.errno
        raise failure from error
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        if target.parent.is_dir():
            _remove(draft)
            _remove(old)


@contextmanager
def new_hdf5(path: Path) -> Iterator[object]:
    """Written through a Python file, so that a full disk is a plain `OSError`."""
    import h5py

    with open(path, "w+b") as handle, h5py.File(handle, "w") as file:
        yield file
