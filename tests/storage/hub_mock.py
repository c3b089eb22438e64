"""The Hugging Face Hub on loopback, with its limits: one host resolves, another has the data."""

import hashlib
import http.server
import json
import re
import threading
import time
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

_API = re.compile(r"/api/datasets/lab/set/(revision|tree)/([^/]+)/?(.*)")
_RESOLVE = re.compile(r"/(datasets/lab/set/resolve|api/resolve-cache)/([^/]+)/(.*)")
_PAGE = 3


class Seen(NamedTuple):
    path: str
    range: str | None
    authorization: str | None


class Hub:
    """Holds hf://datasets/lab/set. Files named `small*` are served by the hub itself."""

    def __init__(self):
        self.commits, self.branches = {}, {}
        self.token = None  # If set, the data is gated.
        self.quota = None  # Resolves in each window of `window` seconds.
        self.window, self._opened, self._spent = 1, 0.0, 0
        self.key = "first"  # URLs that were signed with another have expired.
        self.faults = []  # Statuses for the next requests to either host.
        self.at_hub, self.at_store, self.refused = [], [], 0
        self._lock = threading.Lock()
        self._servers = [_serve(self._hub, self.at_hub), _serve(self._store, self.at_store)]
        self.url, self._store_url = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def push(self, files, branch="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    @property
    def resolves(self):
        return [seen for seen in self.at_hub if "/resolve/" in seen.path]

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def _hub(self, path, query, headers):
        if self.faults:
            return self.faults.pop(), {}, b""
        if not (match := _API.fullmatch(path) or _RESOLVE.fullmatch(path)):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        route, revision, name = map(unquote, match.groups())
        if (commit := self.branches.get(revision, revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route == "revision":
            return 200, {}, json.dumps({"sha": commit}).encode()
        if route == "tree":
            return self._tree(path, self.commits[commit], name, query)
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (wait := self._wait()) is not None:
            return 429, {"RateLimit": f'"resolvers";r=0;t={wait}'}, b""
        if (data := self.commits[commit].get(name)) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if route == "api/resolve-cache":
            return _ranged(data, headers)
        if name.startswith("small"):
            return 307, {"Location": f"/api/resolve-cache/{commit}/{quote(name)}"}, b""
        signed = f"key={self.key}&range={quote(headers['Range'] or '')}"
        location = f"{self._store_url}/{commit}/{quote(name)}?{signed}"
        return 302, {"Location": location, "X-Linked-Size": len(data)}, b""

    def _wait(self):
        with self._lock:
            if (now := time.monotonic()) >= self._opened + self.window:
                self._opened, self._spent = now, 0
            self._spent += 1
            if self.quota is None or self._spent <= self.quota:
                return None
            self.refused += 1
            return int(self._opened + self.window - now)

    def _tree(self, path, files, folder, query):
        entries, start = {}, f"{folder}/" * bool(folder)
        for name in (name for name in files if name.startswith(start)):
            first, slash, _ = name.removeprefix(start).partition("/")
            if slash:
                entries[first] = {"type": "directory", "path": start + first, "size": 0}
            if not slash or "recursive" in query:
                entries[name] = {"type": "file", "path": name, "size": len(files[name])}
        if not entries:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        stop = int(query.get("cursor", [0])[0]) + _PAGE
        link = f"<{self.url}{path}?cursor={stop}{'&recursive=true' * ('recursive' in query)}>"
        headers = {"Link": f'{link}; rel="next"'} if stop < len(entries) else {}
        return 200, headers, json.dumps(list(entries.values())[stop - _PAGE : stop]).encode()

    def _store(self, path, query, headers):
        if self.faults:
            return self.faults.pop(), {}, b""
        if query["key"] != [self.key] or query.get("range") not in (None, [headers["Range"]]):
            return 403, {}, b""
        _, commit, name = unquote(path).split("/", 2)
        return _ranged(self.commits[commit][name], headers)


def _ranged(data, headers):
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", headers["Range"] or "")):
        return 200, {}, data
    start, stop = int(match[1]), min(len(data), int(match[2] or len(data)) + 1)
    if start >= stop:
        return 416, {}, b""
    return 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


def _serve(answer, log):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            url = urlsplit(self.path)
            log.append(Seen(url.path, self.headers["Range"], self.headers["Authorization"]))
            status, headers, body = answer(url.path, parse_qs(url.query), self.headers)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size, block_on_close = 256, False

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server
