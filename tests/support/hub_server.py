"""A mock of the Hugging Face hub on loopback, which also serves plain files, with injectable faults."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API_PATH = re.compile(
    r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info|auth-check)(?:/([^/]+)/?(.*))?)?"
)
_DOWNLOAD_PATH = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Fault:
    """A failure that the server injects into the next `count` requests that match `pattern`."""

    kind: int | str  # an HTTP status, "timeout", "disconnect", or "truncate", which disconnects within the body
    pattern: str = ""  # searched for in "METHOD PATH"
    count: float = float("inf")


class HubServer(ThreadingHTTPServer):
    """Serves the repositories from `add_commit`, and the files in `files`, on a free loopback port."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.snapshots = {}  # files, by repository and commit
        self.branches = {}  # the commit of `main`, by repository
        self.files = {}  # files outside any repository, by URL path
        self.gated = set()  # the repositories that deny downloads
        self.fault = None
        self.requests = []  # "METHOD PATH" of each request so far
        self.supports_ranges = True
        self.stopped = threading.Event()

    def add_commit(self, repository, files):
        """Make `files`, a mapping from name to bytes, the head of `repository`, and return the commit hash."""
        commit = hashlib.sha1(f"{repository} {len(self.snapshots)}".encode()).hexdigest()
        self.snapshots[repository, commit] = files
        self.branches[repository] = commit
        return commit

    def handle_error(self, request, client_address):
        """Suppress the traceback, because clients disconnect early after a timeout or a partial read."""


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(f"{self.command} {path}")
        fault = self.server.fault
        self.fault_kind = None
        if fault and fault.count > 0 and re.search(fault.pattern, f"{self.command} {path}"):
            fault.count -= 1
            self.fault_kind = fault.kind
        if self.fault_kind == "timeout":
            self.server.stopped.wait()
        elif isinstance(self.fault_kind, int):
            self.send_body(self.fault_kind)
        elif self.fault_kind != "disconnect":
            self.dispatch_request(path)

    do_GET = do_HEAD = do_POST = handle_request

    def dispatch_request(self, path):
        if path in self.server.files:
            return self.send_file(self.server.files[path], {})
        if match := _API_PATH.fullmatch(path):
            repository, operation, revision, name = match.groups()
        elif match := _DOWNLOAD_PATH.fullmatch(path):
            repository, revision, name = match.groups()
            operation = "download"
        else:
            return self.send_body(404)
        if repository not in self.server.branches:
            return self.send_body(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = self.server.branches[repository] if revision in (None, "main") else revision
        files = self.server.snapshots.get((repository, commit))
        if files is None:
            return self.send_body(404, headers={"X-Error-Code": "RevisionNotFound"})
        if operation in (None, "revision"):
            return self.send_body(200, json.dumps({"id": repository, "sha": commit}).encode())
        if operation == "paths-info":
            return self.send_body(200, b"[]")
        if operation == "tree" and not name:
            entries = [
                {"type": "file", "path": file_name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for file_name, content in files.items()
            ]
            return self.send_body(200, json.dumps(entries).encode())
        if operation in ("download", "auth-check") and repository in self.server.gated:
            return self.send_body(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.send_body(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(files[name], {"X-Repo-Commit": commit})

    def send_file(self, content, headers):
        headers = headers | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not byte_range or not self.server.supports_ranges:
            return self.send_body(200, content, headers)
        start = int(byte_range[1])
        body = content[start : int(byte_range[2] or len(content)) + 1]
        content_range = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        return self.send_body(206, body, headers | {"Content-Range": content_range})

    def send_body(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault_kind == "truncate" else body)

    def log_message(self, *arguments):
        """Suppress the request log."""
