"""Servers on loopback, for tests and benchmarks.

`python servers.py FOLDER PORT DELAY_SECONDS` serves a folder over HTTP until it is stopped.
"""

import html
import os
import re
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

S3_KEY, S3_SECRET = "dummy-key-id", "dummy-secret-value"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps connections alive
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path).strip("/")
        with server.counting(self.command, name):
            time.sleep(server.delay)
        self.fault = server.fault(self, name)
        path = server.folder / name
        if self.fault == "drop":
            self.close_connection = True
        elif isinstance(self.fault, int):
            self._reply(self.fault, b"failed on purpose", server.fault_headers)
        elif ".." in Path(name).parts or not path.exists():
            self._reply(404, b"not found")
        elif path.is_dir():
            names = (quote(item.name) + "/" * item.is_dir() for item in path.iterdir())
            links = "".join(f'<a href="{html.escape(link)}">link</a>' for link in names)
            self._reply(200, f"<html>{links}</html>".encode(), {"Content-Type": "text/html"})
        else:
            self._send_file(path)

    do_HEAD = do_GET

    def _send_file(self, path):
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            start, stop, code = 0, status.st_size, 200
            headers = {"ETag": f'"{status.st_mtime_ns}"', "Accept-Ranges": "bytes"}
            if self.fault == "no stamps":
                del headers["ETag"]
            asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
            if asked and self.fault != "no ranges":
                first, last = asked.groups()
                start = int(first) if first else max(0, stop - int(last))
                stop = min(stop, int(last) + 1) if first and last else stop
                if start >= stop:
                    return self._reply(416, b"")
                code, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{status.st_size}"
            if count := self._begin(code, stop - start, headers):
                self.connection.sendfile(file, start, count)

    def _reply(self, code, body, headers=None):
        self.wfile.write(body[: self._begin(code, len(body), headers or {})])

    def _begin(self, code, length, headers):
        """Send the headers, and return how much of the body should follow."""
        self.send_response(code)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return 0
        if self.fault == "short":
            self.close_connection = True
            return length // 2
        return length


class FileServer(ThreadingHTTPServer):
    """Serves a folder, with ranges and listings, after `delay` seconds a request.

    `fault(request, name)` gives None, a status code, "drop", "short", "no ranges" or "no stamps".
    A status code is sent with `fault_headers`.
    """

    request_queue_size = 512

    def __init__(self, folder, port=0, delay=0.0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.folder, self.delay, self.fault = Path(folder), delay, lambda request, name: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.most_in_flight, self.fault_headers = [], 0, {}
        self._in_flight, self._lock = 0, threading.Lock()

    @contextmanager
    def counting(self, method, name):
        with self._lock:
            self.requests.append((method, name))
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
        yield
        with self._lock:
            self._in_flight -= 1

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


@contextmanager
def http_server(folder, delay=0.0):
    with FileServer(folder, delay=delay) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def s3_server():
    """moto's S3 server; yields the `storage_options` that reach it."""
    from unittest.mock import patch

    from moto.server import ThreadedMotoServer

    with patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"):
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            yield {
                "key": S3_KEY,
                "secret": S3_SECRET,
                "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
                "client_kwargs": {"region_name": "us-east-1"},
            }
        finally:
            server.stop()


if __name__ == "__main__":
    folder, port, delay = sys.argv[1:]
    with FileServer(folder, int(port), float(delay)) as running:
        print(running.url, flush=True)
        running.serve_forever()
