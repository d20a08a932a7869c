"""URLs, through fsspec. Credentials stay out of every name, message and traceback."""

import glob
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from email.utils import mktime_tz, parsedate_tz
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote

import numpy as np

from ..errors import MissingExtraError, ReadError
from ..kernels.workspace import Workspace
from .locations import Bytes, LocalLocation, Location, Stamp

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem as FileSystem


REQUESTS_IN_FLIGHT = 32
REQUEST_BYTES = 4 * 2**20
ATTEMPTS = 7
PATIENCE_SECONDS = 90  # after which no attempt is begun
SILENCE_SECONDS = 30  # after which an HTTP request counts as failed

# fsspec's caches would show a file to one thread while another is still downloading it.
_DOWNLOADS = [threading.Lock() for _ in range(4 * REQUESTS_IN_FLIGHT)]


def is_url(text: str) -> bool:
    return bool(re.match(r"(\w+::)*[a-zA-Z][a-zA-Z0-9+.-]+://", text))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _status(error: BaseException) -> int | None:
    return getattr(error, "status", None) or getattr(error.__cause__, "status", None)


def _is_absence(error: BaseException) -> bool:
    """fsspec's HTTP look-up calls every failure a missing file, with the truth as the cause."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError):
        return False
    if _status(error):
        return _status(error) == 404
    return cause is None or isinstance(cause, FileNotFoundError) or hasattr(cause, "response")


def _may_pass(error: BaseException) -> bool:
    final = PermissionError | ImportError | TypeError | ValueError | KeyboardInterrupt
    refused = (_status(error) or 0) in (400, 401, 403, 405, 416)
    return not (_is_absence(error) or isinstance(error, final) or refused)


def _asked_pause(error: BaseException) -> float:
    """The seconds that a server's Retry-After asks for, as a number or as a date."""
    headers = getattr(error, "headers", None) or getattr(error.__cause__, "headers", None) or {}
    asked = headers.get("Retry-After", "")
    if date := parsedate_tz(asked):
        now = parsedate_tz(headers.get("Date"))  # by the server's own clock
        return max(0, mktime_tz(date) - (mktime_tz(now) if now else time.time()))
    return float(asked) if asked.isdecimal() else 0


def _origin(system: FileSystem) -> FileSystem:
    """The file system behind any caches, which garble sizes and take failures for absence."""
    from fsspec.implementations.cached import CachingFileSystem

    return _origin(system.fs) if isinstance(system, CachingFileSystem) else system


def _with_defaults(protocol: str, given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"use_listings_cache": False, **given}
    if protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        # By default a stalled request waits five minutes, and a slow one gets no longer.
        timeout = ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        client = settings.get("client_kwargs") or {}
        # fsspec's own retries would log the URL with its credentials, and cut a long pause short.
        return {**settings, "retries": 0, "client_kwargs": {"timeout": timeout, **client}}
    if protocol in ("s3", "s3a"):
        # By default s3fs opens ten connections, and asks each chunk's size before reading it.
        config = {"max_pool_connections": 4 * REQUESTS_IN_FLIGHT}
        config |= settings.get("config_kwargs") or {}
        return {"max_concurrency": 1, **settings, "config_kwargs": config}
    return settings


@dataclass(frozen=True, repr=False, eq=False)
class RemoteLocation(Location):
    """`url` may be a chain, such as `simplecache::s3://a/x.h5` or `zip://x.h5::s3://a/b.zip`."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    remote = True

    @property
    def _links(self) -> list[str]:
        return re.split(r"::(?=(?:\w+::)*[a-zA-Z][\w+.-]*://)", self.url)

    @property
    def is_http(self) -> bool:
        return bool(re.match(r"(\w+::)*https?://", self.url))

    @property
    def listable(self) -> bool:  # type: ignore[override]
        return not self.is_http

    @property
    def name(self) -> str:
        bare = (link.partition("?")[0] if link.startswith("http") else link for link in self._links)
        return re.sub(r"://[^/]*@", "://", "::".join(bare))

    def _around_query(self) -> tuple[str, str, str]:
        """The URL up to the end of the file's own path, and what follows that."""
        if self.is_http:
            return self.url.partition("?")
        links = self._links
        end = next(at for at, link in enumerate(links, 1) if "://" in link)
        return "::".join(links[:end]), "::" * (end < len(links)), "::".join(links[end:])

    def child(self, key: str) -> RemoteLocation:
        base, mark, query = self._around_query()
        return replace(self, url=f"{base.removesuffix('/')}/{key}{mark}{query}")

    def _scrub(self, text: str) -> str:
        in_url = re.findall(r"://[^/:]*:([^/]*)@", self.url) + re.findall(r"=([^&]+)", self.url)
        secrets = {*_texts(self.options), *in_url, *map(unquote, in_url)}
        for secret in sorted(filter(lambda s: len(s) > 3, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def _failure(self, error: Exception) -> ReadError:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        status = _status(error)
        reason = f"HTTP {status}" if status else f"{type(cause).__name__}: {cause}"
        refused = status in (401, 403) or isinstance(error, PermissionError)
        remedy = ". Check the credentials in storage_options" * refused
        if "range requests" in reason:  # whose remedy is not one of our options
            reason = "the server ignores range requests, which this needs"
        if pause := _asked_pause(error):
            remedy = f". The server asks for a pause of {pause:.0f} s; run the call again after it"
        return ReadError(f"{self.name} could not be fetched: {self._scrub(reason)}{remedy}")

    def _settings(self) -> dict[str, Any]:
        protocol = self._links[-1].partition("://")[0]
        if len(self._links) == 1:
            return _with_defaults(protocol, self.options)
        return {**self.options, protocol: _with_defaults(protocol, self.options.get(protocol, {}))}

    def _request[T](self, call: Callable[[FileSystem, str], T]) -> T:
        """`call(filesystem, path)`, tried again while it fails in a way that may pass."""
        try:
            import tenacity
            from fsspec.core import url_to_fs

            system, path = url_to_fs(self.url, **self._settings())
            backoff = tenacity.wait_random_exponential(0.05, max=4)

            def asked(state: tenacity.RetryCallState) -> float:
                error = state.outcome.exception() if state.outcome else None
                return _asked_pause(error) if error else 0

            def give_up(state: tenacity.RetryCallState) -> bool:
                late = (state.seconds_since_start or 0) + state.upcoming_sleep > PATIENCE_SECONDS
                return late or (state.attempt_number >= ATTEMPTS and not asked(state))

            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_may_pass),
                stop=give_up,
                wait=lambda state: asked(state) + backoff(state),
                reraise=True,
            )(call, system, path)
        except ImportError as error:
            failure: Exception = MissingExtraError(
                f"reading {self.name} needs `pip install fsspec aiohttp s3fs tenacity`, or "
                f"fsspec's package for its protocol: {error}"
            )
        except Exception as error:
            failure = self.absent() if _is_absence(error) else self._failure(error)
        # Raised out here, so that the original, which may quote credentials, is not attached.
        raise failure

    def read(
        self, start: int = 0, size: int | None = None, space: Workspace | None = None
    ) -> Bytes:
        if size == 0:
            return np.empty(0, np.uint8)
        chained = len(self._links) > 1
        if chained and start < 0:
            start = max(0, _size(self) + start)
        end = None if size is None or start < 0 else start + size
        limits = {"start": start, "end": end} if start or end else {}

        def fetch(system: FileSystem, path: str) -> bytes:
            try:
                with _DOWNLOADS[hash(path) % len(_DOWNLOADS)] if chained else nullcontext():
                    return system.cat_file(path, **limits)
            except FileNotFoundError:
                if not chained or _origin(system).info(path)["type"] != "file":
                    raise
                raise OSError("it is there, but was not served") from None

        return np.frombuffer(self._request(fetch), np.uint8)[:size]

    def read_runs(self, starts: Sequence[int], out: Bytes) -> None:
        pieces = [
            (start + first, run[first : first + REQUEST_BYTES])
            for start, run in zip(starts, out, strict=True)
            for first in range(0, len(run), REQUEST_BYTES)
        ]
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            list(pool.map(lambda p: Location.read_runs(self, [p[0]], p[1][None]), pieces))

    def _listing(self) -> dict[str, bool]:
        """The names in this folder, and whether each is a folder."""
        own, entries = self._request(lambda fs, path: (path, _origin(fs).ls(path, detail=True)))
        names = {
            name.rpartition("/")[2]: entry["type"] == "directory"
            for entry in entries
            if (name := entry["name"].rstrip("/")) != own.rstrip("/")
        }
        if self.is_http:  # a listing page also has links that sort it
            return {name: folder for name, folder in names.items() if "?" not in name}
        return names

    def children(self) -> list[str]:
        return sorted(self._listing())

    def glob(self) -> list[RemoteLocation]:
        """The matches, or this location itself if it has no wildcard.

        fsspec's own would pass over a folder that it failed to list, and so lose its files.
        """
        base, mark, query = self._around_query()
        parts = base.rstrip("/").split("/")
        in_path = range(2 if mark == "::" else 3, len(parts))  # a path in an archive has no host
        if not (first := next((at for at in in_path if glob.has_magic(parts[at])), None)):
            return [self]
        root = replace(self, url="/".join([*parts[:first], ""]) + mark + query)
        return list({found.url: found for found in root._matches(parts[first:])}.values())

    def _matches(self, parts: Sequence[str]) -> Iterator[RemoteLocation]:
        pattern, rest = parts[0], parts[1:]
        try:
            listing = self._listing()
        except FileNotFoundError:
            return
        if pattern == "**":
            yield from self._matches(rest or ["*"])
            rest = parts
        for name, is_folder in listing.items():
            plain = unquote(name) if self.is_http else name
            hidden = plain.startswith(".") and not pattern.startswith(".")
            if hidden or not fnmatchcase(plain, pattern):
                continue
            if not rest:
                yield self.child(name)
            elif is_folder:
                yield from self.child(name)._matches(rest)

    def stamp(self) -> Stamp:
        return _stamp(self._request(lambda system, path: _origin(system).info(path)))

    def stamps_below(self) -> Iterator[object]:
        if self.listable:
            found = self._request(lambda system, path: _origin(system).find(path, detail=True))
            yield from ((name, _stamp(found[name])) for name in sorted(found))


def _stamp(info: Mapping[str, Any]) -> Stamp:
    marks = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified")
    return info.get("size"), next((str(info[mark]) for mark in marks if info.get(mark)), None)


def _size(location: Location) -> int:
    if (size := location.stamp()[0]) is None:
        raise ReadError(f"the server of {location.name} does not give the file's size")
    return size


def as_file(location: Location) -> str | BinaryIO:
    """What h5py and zipfile open: a path if there is one, else a file object."""
    if isinstance(location, LocalLocation):
        return location.path
    from fsspec.spec import AbstractBufferedFile

    class RangeFile(AbstractBufferedFile):
        def _fetch_range(self, start: int, end: int) -> bytes:
            return location.read(start, min(end, self.size) - start).tobytes()

    cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": 64}}
    return RangeFile(None, location.name, block_size=2**16, size=_size(location), **cache)
