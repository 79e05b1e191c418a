"""A stand-in for the Hub on loopback: enough of its HTTP API to create a repository, commit to it and download."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # "models/user/name" or "spaces/user/name" -> {path: bytes}
        self.created = []
        self.downloaded = set()


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


def _digest(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            return self._create(json.loads(body))
        if self.path == "/api/validate-yaml":
            return self._send({})
        name, action = re.match(r"/api/(\w+/[^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            modes = dict(uploadMode="regular", shouldIgnore=False)
            return self._send({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        files = self.server.repositories[name]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        address = f"{self.server.url}/{name.removeprefix('models/')}"
        self._send({"commitUrl": f"{address}/commit/{_digest(files)}", "commitOid": _digest(files)})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if match := re.match(r"/api/(\w+/[^/]+/[^/]+)/tree/", path):
            files = self.server.repositories[match[1]]
            return self._send([dict(type="file", path=name, size=len(data), oid="0") for name, data in files.items()])
        if match := re.fullmatch(r"/api/(\w+/([^/]+/[^/]+))", path):
            if match[1] in self.server.repositories:
                return self._send({"id": match[2]})
            return self._send({}, 404, {"X-Error-Code": "RepoNotFound"})
        if match := re.match(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            files = self.server.repositories[f"models/{match[1]}"]
            if match[2] in files:
                self.server.downloaded.add(match[2])
                headers = {"X-Repo-Commit": _digest(files), "ETag": _digest(files[match[2]])}
                return self._send(files[match[2]], headers=headers)
        self._send({}, 404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _create(self, request):
        name = f"{request.get('type', 'model')}s/{request['organization']}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        card = {"README.md": b"---\nsdk: gradio\n---\n"} if request.get("type") == "space" else {}
        self.server.repositories.setdefault(name, card)
        self.server.created.append(request)
        self._send({"url": f"{self.server.url}/{name.removeprefix('models/')}"}, status)

    def _send(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
