"""Data behind URLs, on an HTTP server and an S3 server that run on loopback."""

import collections
import itertools
import logging
import math
import shutil
import threading
import time
import traceback
from email.utils import formatdate

import h5py
import numpy as np
import pytest
import zarr
from reference import assert_accurate, planted
from servers import S3_KEY, S3_SECRET, http_server, s3_server
from surroundings import assert_scores, store

import streampca
from streampca.storage import remote

DATA = planted(600, 12)
NAMES = [
    "plain.zarr", "v2.zarr", "sharded.zarr", "group.zarr", "packed.zip", "gzip.h5", "flat.h5",
    "lzf.h5", "flat.npy", "parts/*.npy", "runs/*/x.h5", "runs/**/x.h5", "stores/p?.zarr",
]  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    store(root / "plain.zarr", DATA, 50)
    store(root / "v2.zarr", DATA, 200, zarr_format=2)
    store(root / "sharded.zarr", DATA, 100, shards=(300, 12))
    zarr.create_group(root / "group.zarr").create_array("x", data=DATA, chunks=(300, 6))
    shutil.make_archive(root / "packed", "zip", root / "v2.zarr")
    store(root / "gzip.h5", DATA, 200, compression="gzip")
    store(root / "lzf.h5", DATA, 200, compression="lzf", fletcher32=True)
    with h5py.File(root / "flat.h5", "w") as file:
        file["x"] = DATA
    store(root / "flat.npy", DATA)
    (root / "parts").mkdir()
    for number, rows in zip((1, 2, 10), np.split(DATA, 3), strict=True):
        (root / f"runs/{number}").mkdir(parents=True)
        store(root / f"parts/part {number}.npy", rows)
        store(root / f"runs/{number}/x.h5", rows, 200)
        store(root / f"stores/p{min(number, 3)}.zarr", rows, 200)
    return root


@pytest.fixture
def http(folder):
    with http_server(folder) as server:
        yield server


@pytest.fixture(scope="module")
def s3(folder):
    import s3fs

    with s3_server() as options:
        system = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        system.call_s3("create_bucket", Bucket="bucket")
        files = (path for path in folder.rglob("*") if path.is_file())
        system.pipe({f"bucket/{path.relative_to(folder)}": path.read_bytes() for path in files})
        yield options


@pytest.fixture
def few_attempts(monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 2)


def check(url, **options):
    pca = streampca.StreamingPCA(4)
    scores = pca.fit_transform(url, **options)
    assert_accurate(pca, DATA)
    assert_scores(scores, pca, DATA)
    assert pca.info_.passes == 1


@pytest.mark.parametrize("name", NAMES)
def test_http(http, name):
    check(f"{http.url}/{name}".replace("?", "[0-9]"))  # over HTTP a ? begins the query


@pytest.mark.parametrize("name", NAMES)
def test_s3(s3, name):
    check(f"s3://bucket/{name}", storage_options=s3)


@pytest.mark.parametrize("name", ["absent.zarr", "absent.h5", "parts/*.h5", "absent/*.npy"])
def test_what_is_not_there_is_not_found(http, s3, name):
    for url, options in ((http.url, None), ("s3://bucket", s3)):
        with pytest.raises(FileNotFoundError) as caught:
            streampca.fit(f"{url}/{name}", storage_options=options)
        assert f"{url}/{name}" in str(caught.value)


def test_each_chunk_is_fetched_once_with_many_requests_in_flight(http):
    http.delay = 0.05
    streampca.fit(f"{http.url}/plain.zarr", 4, n_jobs=1)
    chunks = collections.Counter(name for _, name in http.requests if "/c/" in name)
    assert list(chunks.values()) == [1] * 12
    assert http.most_in_flight >= 6


def test_an_absent_chunk_is_the_fill_value(tmp_path):
    data = DATA.copy()
    data[:300, :6] = 0
    zarr.create_array(tmp_path / "x.zarr", data=data, chunks=(300, 6))
    with http_server(tmp_path) as server:
        pca = streampca.fit(f"{server.url}/x.zarr", 4)
    assert_accurate(pca, data)
    assert pca.info_.absent_chunks == 1


@pytest.mark.parametrize("name", ["plain.zarr", "sharded.zarr", "gzip.h5", "runs/*/x.h5"])
def test_a_server_that_fails_some_requests(http, name):
    faults, seen = itertools.cycle([500, "drop", "short", 503, 429]), collections.Counter()

    def every_other(request, name):
        key = request.command, name, request.headers["Range"]
        seen[key] += 1
        return next(faults) if seen[key] % 2 else None

    http.fault = every_other
    assert_accurate(streampca.fit(f"{http.url}/{name}", 4), DATA)
    assert max(seen.values()) >= 2


@pytest.mark.parametrize("fault", [403, 500, "drop", "short"])
@pytest.mark.parametrize(
    ("name", "failing"),
    [
        ("group.zarr", "group.zarr/x/c/1/1"),
        ("sharded.zarr", "sharded.zarr/c/1/0"),
        ("plain.zarr", "plain.zarr/zarr.json"),
        ("gzip.h5", "gzip.h5"),
        ("runs/*/x.h5", "runs/2"),
    ],
)
def test_a_failure_is_never_an_absence(http, few_attempts, name, failing, fault):
    http.fault = lambda request, name: fault if name == failing else None
    with pytest.raises(streampca.ReadError, match=f"{failing} could not be fetched"):
        streampca.fit(f"{http.url}/{name}", 4, unwritten="fill")


def test_a_request_that_stalls_is_made_again(http, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE_SECONDS", 0.5)
    chunk, over = ("GET", "v2.zarr/1.0"), threading.Event()

    def stall_once(request, name):
        if name == chunk[1] and http.requests.count(chunk) == 1:
            over.wait(60)

    http.fault = stall_once
    assert_accurate(streampca.fit(f"{http.url}/v2.zarr", 4), DATA)
    over.set()
    assert http.requests.count(chunk) > 1


def test_a_refusal_is_not_tried_again(http):
    http.fault = lambda request, name: 403
    with pytest.raises(OSError, match="HTTP 403.*storage_options"):
        streampca.fit(f"{http.url}/plain.zarr")
    assert len(http.requests) == 1


def test_an_s3_refusal_is_not_an_absence(s3, http):
    http.fault = lambda request, name: 403
    with pytest.raises(streampca.ReadError, match="could not be fetched.*storage_options"):
        streampca.fit("s3://bucket/plain.zarr", storage_options={**s3, "endpoint_url": http.url})


@pytest.mark.parametrize("name", ["sharded.zarr", "gzip.h5", "flat.npy"])
def test_a_server_without_ranges(http, name):
    http.fault = lambda request, name: "no ranges"
    with pytest.raises(streampca.ReadError, match="ignores range requests"):
        streampca.fit(f"{http.url}/{name}", 4)


def test_a_file_replaced_on_the_server(tmp_path):
    store(tmp_path / "x.npy", DATA)
    with http_server(tmp_path) as server:
        source = streampca.open(f"{server.url}/x.npy")
        store(tmp_path / "x.npy", DATA + 1)
        with pytest.raises(streampca.ReadError, match="x.npy changed"):
            streampca.fit(source)


def test_an_s3_store_rewritten_in_place_is_other_data(s3, folder, tmp_path):
    import s3fs

    system = s3fs.S3FileSystem(**s3, skip_instance_cache=True)
    system.copy("bucket/v2.zarr", "bucket/changing.zarr", recursive=True)
    options = {"storage_options": s3, "checkpoint": tmp_path / "fit.ckpt"}
    with pytest.raises(ZeroDivisionError):
        streampca.fit("s3://bucket/changing.zarr", progress=lambda *_: 1 / 0, **options)
    system.pipe("bucket/changing.zarr/0.0", (folder / "v2.zarr/1.0").read_bytes())
    with pytest.raises(ValueError, match="other data"):
        streampca.fit("s3://bucket/changing.zarr", **options)


@pytest.mark.parametrize("way", ["header", "query", "password", "s3"])
def test_credentials_go_to_the_server_and_nowhere_else(
    way, http, s3, tmp_path, caplog, capfd, few_attempts
):
    secret = S3_SECRET
    url, options = {
        "header": (f"{http.url}/gzip.h5", {"headers": {"Authorization": f"Bearer {secret}"}}),
        "query": (f"{http.url}/plain.zarr?token={secret}", None),
        "password": (f"{http.url}/flat.npy".replace("://", f"://user:{secret}@"), None),
        "s3": ("s3://bucket/v2.zarr", s3),
    }[way]
    http.fault = lambda request, name: (
        None if request.headers["Authorization"] or secret in request.path else 401
    )
    caplog.set_level(logging.INFO)
    source = streampca.open(url, storage_options=options)
    pca = streampca.fit(url, 4, storage_options=options, progress=True)
    assert_accurate(pca, DATA)
    pca.save(tmp_path / "model.h5")
    with pytest.raises(ZeroDivisionError):
        streampca.fit(source, checkpoint=tmp_path / "fit.ckpt", progress=lambda *_: 1 / 0)
    shown = [source, vars(source), pca, pca.info_, streampca.plan(source), pca._repr_html_()]
    shown += [(tmp_path / name).read_bytes() for name in ("model.h5", "fit.ckpt")]
    if way == "s3":
        options = {**s3, "endpoint_url": http.url}
    for fault in (403, 404, "drop") if way != "s3" else (403, 404):
        http.fault = lambda request, name, fault=fault: fault
        with pytest.raises(streampca.StreamPCAError) as caught:
            streampca.fit(url, storage_options=options)
        shown.append(traceback.format_exception(caught.value))
    text = repr([shown, caplog.text, capfd.readouterr()])
    assert secret not in text and S3_KEY not in text


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
@pytest.mark.parametrize("name", ["gzip.h5", "plain.zarr", "sharded.zarr", "parts/*.npy"])
def test_chained_cache_urls(http, tmp_path, cache, name):
    check(f"{cache}::{http.url}/{name}", storage_options={cache: {"cache_storage": str(tmp_path)}})


def test_a_file_in_a_remote_archive(tmp_path, folder):
    shutil.make_archive(tmp_path / "parts", "zip", folder / "parts")
    with http_server(tmp_path) as server:
        check(f"zip://*.npy::{server.url}/parts.zip")


def test_a_failure_behind_a_cache_is_no_absence_and_shows_no_secret(http, tmp_path, few_attempts):
    http.fault = lambda request, name: 500 if name.endswith("c/3/0") else None
    url = f"simplecache::{http.url}/plain.zarr?token=in-query".replace("://", "://me:password@")
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    with pytest.raises(streampca.ReadError, match="c/3/0 could not be fetched") as caught:
        streampca.fit(url, storage_options=options, unwritten="fill")
    text = "".join(traceback.format_exception(caught.value))
    assert "in-query" not in text and "password" not in text


@pytest.mark.parametrize(("status", "dated"), [(429, False), (503, True)])
def test_retry_after_is_honoured(http, few_attempts, status, dated):
    ready = math.ceil(time.time()) + 1 if dated else time.time() + 1
    http.fault_headers = {"Retry-After": formatdate(ready, usegmt=True) if dated else 1}
    http.fault = lambda request, name: status if time.time() < ready else None
    assert_accurate(streampca.fit(f"{http.url}/flat.npy", 4), DATA)
    assert len(http.requests) < 16


def test_a_pause_that_is_too_long_is_an_error_at_once(http):
    http.fault, http.fault_headers = lambda request, name: 429, {"Retry-After": 3600}
    with pytest.raises(streampca.ReadError, match="HTTP 429.*pause of 3600 s"):
        streampca.fit(f"{http.url}/flat.npy")
    assert len(http.requests) == 1
