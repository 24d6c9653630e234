"""A mock of the W&B server on loopback, for the real client. It stores one run, and can be made to fail."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DISCONNECT = "disconnect"


class MockWandbServer(ThreadingHTTPServer):
    """`history` has the stored rows. Connections are refused until `start` is called.

    `failure` applies to every request, and `upload_failure` to uploads of rows. Each is None, an HTTP status or
    DISCONNECT.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failure = None
        self.upload_failure = None
        self.failed_request_count = 0
        self.is_stop_requested = False
        self.history = []
        self.summary = {}
        self.exit_code = None
        self._run = None
        self._thread = threading.Thread(target=self.serve_forever, args=(0.05,))

    def start(self):
        self.server_activate()
        self._thread.start()

    def server_close(self):
        if self._thread.is_alive():
            self.shutdown()
        super().server_close()

    def store_upload(self, body):
        """Store lines at their offset. Like W&B, this overwrites the lines that a client sends again."""
        files = body.get("files") or {}
        if chunk := files.get("wandb-history.jsonl"):
            rows = list(map(json.loads, chunk["content"]))
            self.history[chunk["offset"] : chunk["offset"] + len(rows)] = rows
        if chunk := files.get("wandb-summary.json"):
            self.summary = json.loads(chunk["content"][-1])
        self.exit_code = body.get("exitcode", self.exit_code)
        return {"stopped": self.is_stop_requested}

    def answer_query(self, body):
        """Return the `data` of a GraphQL response, with only the fields that the client needs."""
        operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
        variables = body.get("variables") or {}
        match operation:
            case "UpsertBucket":
                project = {"name": variables.get("project"), "entity": {"name": "team"}}
                self._run = self._run or {"id": "1", "name": variables["name"], "project": project}
                return {"upsertBucket": {"bucket": self._run}}
            case "RunResumeStatus":
                return {"model": {"bucket": self._run and self._run | self._get_resume_status()}}
            case "Run" | "RunHistoryKeys":
                history_keys = {"lastStep": self.history[-1]["_step"]} if self.history else None
                return {"project": {"run": self._run | {"state": "running", "historyKeys": history_keys}}}
            case "CreateRunFiles":
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
            case "RunStoppedStatus":
                return {"project": {"run": {"stopped": self.is_stop_requested}}}
            case "Viewer" | "GetViewer" | "GetDefaultEntity":
                return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}
        return {}

    def _get_resume_status(self):
        return {
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.history),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        is_upload = self.path.endswith("/file_stream")
        if failure := self.server.failure or (is_upload and self.server.upload_failure):
            self.server.failed_request_count += 1
            if failure != DISCONNECT:
                self._send_json(failure, {"error": "injected failure"})
            return
        body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
        self._send_json(200, self.server.store_upload(body) if is_upload else {"data": self.server.answer_query(body)})

    def _send_json(self, status, value):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
