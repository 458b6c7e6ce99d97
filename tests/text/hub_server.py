"""As much of the Hugging Face Hub's protocol as fetching a model's files takes, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote

from huggingface_hub import constants

MODEL = "maker/model"


class Hub(ThreadingHTTPServer):
    """Serves `MODEL`, and a dataset of the same name. `requests` lists the paths that were asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches, self.requests, self.is_down = {}, {}, [], False
        self.sent = 0  # The bytes of ranges.

    def push(self, files, branch="main"):
        commit = _sha(repr(files).encode())
        self.commits[commit], self.branches[branch] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if "/maker/" in path:
            hub.requests.append(path)
        if hub.is_down:
            return self._answer(503)
        if path == f"/api/datasets/{MODEL}":
            path += "/revision/main"
        asked = re.fullmatch(rf"(?:/api)?(?:/models|/datasets)?/{MODEL}/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not asked:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        what, revision, name = map(unquote, asked.groups())
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if what == "revision":
            return self._answer(200, body=json.dumps({"id": MODEL, "sha": commit}).encode())
        if what == "tree":
            if listed := _tree(files, name, is_deep="recursive=true" in self.path.lower()):
                return self._answer(200, body=json.dumps(listed).encode())
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            hub.sent += len(part := files[name][int(span[1]) : int(span[2]) + 1])
            return self._answer(206, body=part)
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_sha(files[name])}"'}, files[name])

    do_HEAD = do_GET

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tree(files, folder, *, is_deep):
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    entries = [{"type": "file", "path": name, "size": len(data), "oid": _sha(data)} for name, data in files.items()]
    entries += [{"type": "directory", "path": name, "oid": _sha(b"")} for name in sorted(folders)]
    inside = PurePosixPath(folder)
    return [one for one in entries if inside in PurePosixPath(one["path"]).parents[: None if is_deep else 1]]


def _sha(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """A hub that the client in this process takes for the real one, with an empty cache."""
    with Hub() as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
