"""moto's S3 on loopback, behind a layer that counts requests and injects faults. Use the fixture `s3`."""

import contextlib
import dataclasses
import itertools
import os
import re
import threading
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET = "made-up-key-id", "made-up/secret+key"
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}


class Seen(NamedTuple):
    """`key` is without the bucket, and `sent` is the size of the answer's body. A listing's method is LIST."""

    method: str
    key: str
    range: str | None
    sent: int


@dataclasses.dataclass
class _Fault:
    what: int | str | Callable[[], None]
    method: str
    key: str
    times: float
    after: int


class Server:
    def __init__(self):
        self._app = create_backend_app("s3")
        self._lock = threading.Lock()  # moto's conditional writes are not atomic by themselves.
        self._numbers = itertools.count()
        self._unstalled = threading.Event()
        self._faults = []
        self.requests = []
        self.endpoint = self.bucket = self.url = None

    def start_afresh(self):
        self.heal()
        self.bucket = f"bucket-{next(self._numbers)}"
        self.url = f"s3://{self.bucket}"
        self._direct("PUT", "")
        self.requests.clear()

    def inject(self, what, *, method="GET", key="", times=1, after=0):
        """Spoil `times` requests (or `math.inf`) whose method and key match these patterns, once `after` have passed.

        `what` is a status such as 503; "stall" for no answer; "cut" for half of the body; "flip" for one wrong byte;
        "lost" for a 500 after the work was done; or a function to call before the request is served.
        """
        self._faults.append(_Fault(what, method, key, times, after))

    def heal(self):
        self._faults.clear()
        self._unstalled.set()
        self._unstalled = threading.Event()

    def sent(self, key=""):
        """The bytes downloaded of the files that match this pattern."""
        return sum(seen.sent for seen in self.requests if seen.method == "GET" and re.search(key, seen.key))

    def put(self, key, data, *, is_public=False):
        """Like `get`, `delete`, `keys` and `upload`, this is not counted and meets no fault."""
        self._direct("PUT", key, data, acl="public-read" if is_public else "private")
        return f"{self.url}/{key}"

    def get(self, key):
        return self._direct("GET", key)

    def delete(self, key):
        self._direct("DELETE", key)

    def keys(self, prefix=""):
        return re.findall("<Key>(.*?)</Key>", self._direct("GET", "", query={"prefix": prefix}).decode())

    def upload(self, folder, prefix):
        """Copies a local folder, and gives its URL."""
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(str(prefix / path.relative_to(folder)), path.read_bytes())
        return f"{self.url}/{prefix}"

    def _direct(self, method, key, data=b"", query=None, acl="private"):
        path = urllib.parse.quote(f"/{self.bucket}/{key}".removesuffix("/" if not key else ""))
        headers = {"Authorization": "made-up", "Content-Type": "application/octet-stream", "x-amz-acl": acl}
        with self._lock:
            answer = self._app.test_client().open(path, method=method, data=data, headers=headers, query_string=query)
        assert answer.status_code < 300, answer.data
        return answer.data

    def _fault_for(self, method, key):
        with self._lock:
            for fault in self._faults:
                if fault.times and re.fullmatch(fault.method, method) and re.search(fault.key, key):
                    fault.after -= 1
                    if fault.after < 0:
                        fault.times -= 1
                        return fault.what
        return None

    def __call__(self, environ, start_response):
        request = Request(environ, populate_request=False, shallow=True)
        method, key = request.method, request.path.lstrip("/").partition("/")[2]
        if method == "GET" and not key:
            method, key = "LIST", request.args.get("prefix", "")
        fault = self._fault_for(method, key)
        if callable(fault):
            fault()
        if fault == "stall":
            self._unstalled.wait(60)
        if isinstance(fault, int) or fault == "stall":
            answer = _error(503 if fault == "stall" else fault)
        else:
            with self._lock:
                answer = Response.from_app(self._app, environ, buffered=True)
        body = answer.get_data()
        if fault == "lost":
            answer = _error(500)
        elif fault == "cut":
            answer.response = [body := body[: len(body) // 2]]  # The header still promises all of it.
        elif fault == "flip":
            answer.set_data(body[:-1] + bytes([body[-1] ^ 1]))
        if fault != "stall":
            self.requests.append(Seen(method, key, request.headers.get("Range"), len(body)))
        return answer(environ, start_response)


def _error(status):
    return Response(f"<Error><Code>{_CODES.get(status, status)}</Code><Message>Injected</Message></Error>", status)


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextlib.contextmanager
def serving():
    """While it runs, this process and its children find the server and made-up credentials in the environment."""
    server = Server()
    http = make_server("127.0.0.1", 0, server, threaded=True, request_handler=_Quiet)
    server.endpoint = f"http://127.0.0.1:{http.port}"
    settings = {
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_ENDPOINT_URL_S3": server.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # So that the retries under test are ours.
        "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
    }
    threading.Thread(target=http.serve_forever, args=(0.05,), daemon=True).start()
    with mock.patch.dict(os.environ, settings):
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            os.environ.pop(name, None)
        yield server
    server.heal()
    http.shutdown()
