"""A real S3-compatible server (SeaweedFS) on loopback, behind a proxy that records and breaks requests."""

import contextlib
import http.client
import os
import random
import shutil
import socket
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import fsspec
import pytest

from support.waiting import wait_until

ACCESS_KEY = "lexkiln-test-access-key"
SECRET_KEY = "lexkiln-test-secret-key"
BUCKET = "tests"
_HOST = "127.0.0.1"
_PORT_FLAGS = [f"-{name}.port{suffix}" for name in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]


class Request(NamedTuple):
    method: str
    path: str  # with the query
    byte_range: str | None


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        store = self.server.store
        request = Request(self.command, self.path, self.headers["Range"])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        store.requests.append(request)
        fault = store.choose_fault(request)
        if fault == "disconnect":
            self.close_connection = True
            return
        if isinstance(fault, int):
            status, headers, content = fault, [("Content-Length", "0")], b""
        else:
            with contextlib.closing(http.client.HTTPConnection(_HOST, store.server_port)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, headers, content = response.status, response.getheaders(), response.read()
        if fault == "corrupt":
            content = random.Random(len(store.requests)).randbytes(len(content))
            headers = [(name, value) for name, value in headers if "checksum" not in name.lower()]
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(*(("Content-Length", len(content)) if name == "Transfer-Encoding" else (name, value)))
        self.end_headers()
        self.close_connection = fault == "truncate"
        self.wfile.write(content[: len(content) // 2] if fault == "truncate" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill clients.
            super().handle()


class ObjectStore:
    """The server on `server_port`. Clients with `environment` reach it through the proxy, and `files` directly.

    `choose_fault` is called with each request, and may block. It returns None, an HTTP status, "disconnect",
    "truncate" or "corrupt".
    """

    def __init__(self, server_port, proxy_port):
        self.server_port = server_port
        self.files = fsspec.filesystem(
            "s3",
            key=ACCESS_KEY,
            secret=SECRET_KEY,
            endpoint_url=f"http://{_HOST}:{server_port}",
            use_listings_cache=False,
        )
        self.environment = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": f"http://{_HOST}:{proxy_port}",
            "AWS_MAX_ATTEMPTS": "1",  # so that lexkiln's own retries are tested
        }
        self.reset()

    def reset(self):
        self.requests = []
        self.choose_fault = lambda request: None

    def list_paths(self, address):
        """Return the sorted paths of the files below `address`, relative to it."""
        prefix = address.removeprefix("s3://") + "/"
        return [path.removeprefix(prefix) for path in self.files.find(address)]


def _reserve_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_HOST, 0))).getsockname()[1] for _ in range(count)]


def _accepts_connections(port):
    with socket.socket() as client:
        return client.connect_ex((_HOST, port)) == 0


@contextlib.contextmanager
def run_object_store():
    """Start the server and the proxy, and yield an `ObjectStore` that has the bucket `BUCKET`."""
    if not shutil.which("weed"):
        skip_or_fail = pytest.fail if os.environ.get("CI") else pytest.skip
        skip_or_fail("requires SeaweedFS's `weed` on PATH, which conda-forge has as seaweedfs")
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="weed-"))  # A socket's path must be short.
        # Without this variable, a client that lacks credentials asks the cloud's metadata address for them.
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("AWS_EC2_METADATA_DISABLED", "true")
        ports = dict(zip(_PORT_FLAGS, _reserve_ports(len(_PORT_FLAGS)), strict=True))
        command = [
            *("weed", "server", "-s3", f"-dir={directory}", f"-ip={_HOST}", f"-ip.bind={_HOST}"),
            *("-master.telemetry=false", "-master.raftHashicorp", "-master.electionTimeout=1s"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"),
            *(f"-filer.localSocket={directory}/filer.sock", f"-s3.localSocket={directory}/s3.sock"),
            *(f"{flag}={port}" for flag, port in ports.items()),
        ]
        credentials = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        variables = {"PATH": os.environ["PATH"], "HOME": directory, **credentials}
        log = stack.enter_context(tempfile.TemporaryFile())
        server = stack.enter_context(subprocess.Popen(command, cwd=directory, env=variables, stdout=log, stderr=log))
        stack.callback(server.kill)
        wait_until(lambda: server.poll() is not None or _accepts_connections(ports["-s3.port"]))
        assert server.poll() is None, os.pread(log.fileno(), 1 << 16, 0).decode()
        proxy = stack.enter_context(ThreadingHTTPServer((_HOST, 0), _ProxyHandler))
        proxy.store = ObjectStore(ports["-s3.port"], proxy.server_port)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        proxy.store.files.mkdir(BUCKET)
        yield proxy.store
