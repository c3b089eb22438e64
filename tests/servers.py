"""Real servers on loopback, and a proxy that makes them slow or faulty. Benchmarks use them too."""

import base64
import collections
import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

S3_KEY, S3_SECRET = "test", "test-secret"
BUCKET = "bucket"
REQUEST_KINDS = ("listings", "versions", "whole files", "ranges")
CLOUD_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", "IDENTITY_", "MSI_", "GCE_")


def find_program(name):
    """On the path, in Debian's sbin, or where `make test` installs servers."""
    installed = Path(__file__).resolve().parents[1] / ".servers" / "bin"
    return shutil.which(name) or shutil.which(name, path=f"/usr/sbin:{installed}")


def reserve_port():
    """A socket that keeps a port from others, and refuses connections, until it is closed."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


def cloud_settings(s3_port, other_port):
    """Endpoints and credentials. Without them a client asks its cloud's metadata address."""
    other = f"http://127.0.0.1:{other_port}"
    google = {"gcs_base_url": other, "disable_oauth": True}
    google |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    return {
        "AWS_ACCESS_KEY_ID": S3_KEY,
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_METADATA_ENDPOINT": other,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(google),
        "GOOGLE_BASE_URL": other,
        "GOOGLE_ALLOW_HTTP": "true",
        "GCE_METADATA_HOST": f"127.0.0.1:{other_port}",
        "GCE_METADATA_IP": f"127.0.0.1:{other_port}",
        "AZURE_STORAGE_ACCOUNT_NAME": "test",
        "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"test-secret").decode(),
        "AZURE_STORAGE_ENDPOINT": other,
        "AZURE_ALLOW_HTTP": "true",
        "AZURE_MSI_ENDPOINT": other,
        "no_proxy": "127.0.0.1,localhost",
    }


class _Server:
    def _start(self, command, folder, **options):
        self._numbers, self._log = itertools.count(), folder / "output.log"
        with open(self._log, "wb") as output:
            self.process = subprocess.Popen(
                command, cwd=folder, stdout=output, stderr=output, **options
            )

    def _wait_until(self, ready):
        try:
            deadline = time.monotonic() + 120
            while not ready():
                failed = self.process.poll() is not None or time.monotonic() > deadline
                assert not failed, self._log.read_text()[-3000:]
                time.sleep(0.05)
        except BaseException:
            self.close()
            raise

    def close(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


class Nginx(_Server):
    """Serves `root` at `url`. Below `url/no-ranges/` it serves the same without ranges."""

    def __init__(self, folder, *, listen="", directives="", prefix=()):
        folder = Path(folder)
        self.root = folder / "root"
        self.root.mkdir(parents=True, exist_ok=True)
        with reserve_port() as holder:
            self.port = holder.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(
            f"""daemon off; master_process off; pid {folder}/pid; error_log stderr;
            events {{ worker_connections 4096; }}
            http {{
                access_log off; sendfile on; keepalive_requests 1000000;
                {" ".join(f"{kind}_temp_path {folder}/temporary;" for kind in kinds)}
                server {{
                    listen 127.0.0.1:{self.port} {listen}; root {self.root};
                    location /no-ranges/ {{ alias {self.root}/; max_ranges 0; }}
                    {directives}
                }}
            }}"""
        )
        command = [*prefix, find_program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]
        self._start(command, folder)
        self._wait_until(lambda: _answers(self.port))

    def publish(self, path):
        """The URL of a file or folder. It is a link, so later changes show."""
        path = Path(path).absolute()
        (folder := self.root / str(next(self._numbers))).mkdir()
        (folder / path.name).symlink_to(path)
        return f"{self.url}/{folder.name}/{quote(os.fsencode(path.name))}"


class NginxBucket(Nginx):
    """Enough of S3 to read `root/bucket`, with a log. Any listing gives the files it began with."""

    def __init__(self, folder):
        entries = "".join(
            f"<Contents><Key>{path.relative_to(folder / 'root' / BUCKET)}</Key>"
            f'<ETag>"{int(status.st_mtime):x}-{status.st_size:x}"</ETag>'
            f"<Size>{status.st_size}</Size><LastModified>2025-01-01T00:00:00Z</LastModified>"
            "</Contents>"
            for path in sorted((folder / "root" / BUCKET).rglob("*.*"))
            for status in [path.stat()]
        )
        (folder / "root/listing").write_text(f"<ListBucketResult>{entries}</ListBucketResult>")
        listing = f"location = /{BUCKET} {{ try_files /listing =404; }}"
        self._requests = folder / "access.log"
        unlogged = "location = /unlogged { access_log off; return 204; }"
        super().__init__(folder, directives=f"access_log {self._requests}; {listing} {unlogged}")

    def requests(self):
        """How many of each of REQUEST_KINDS there have been since the last call."""
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"GET /unlogged HTTP/1.0\r\n\r\n")
            connection.recv(1)  # A request is logged after its answer, but before the next.
        lines = self._requests.read_text().splitlines()
        self._requests.write_bytes(b"")
        marks = (("list-type" in line, '"HEAD ' in line, '" 200 ' in line, True) for line in lines)
        return collections.Counter(REQUEST_KINDS[each.index(True)] for each in marks)


class SeaweedFS(_Server):
    """An S3 server that checks signatures, with one bucket. `store` is a client of that."""

    def __init__(self, folder, port, *, wait=True):
        from obstore.store import S3Store

        self.port, self.url = port, f"http://127.0.0.1:{port}"
        names = ["s3.port.grpc"]
        names += [
            f"{part}.port{to}" for part in ("master", "volume", "filer") for to in ("", ".grpc")
        ]
        with contextlib.ExitStack() as stack:
            ports = [stack.enter_context(reserve_port()).getsockname()[1] for _ in names]
        command = [find_program("weed"), "server", f"-dir={folder}", "-s3", f"-s3.port={port}"]
        command += [f"-{name}={number}" for name, number in zip(names, ports, strict=True)]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=40"]
        command += ["-volume.minFreeSpace=0", "-master.peers=none"]
        self._ports = [port, *ports]
        settings = {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET}
        settings["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"
        self.store = S3Store(
            BUCKET,
            endpoint=self.url,
            region="us-east-1",
            access_key_id=S3_KEY,
            secret_access_key=S3_SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 8},  # It fails a put now and then while it warms up.
        )
        self._start(command, Path(folder), env={**os.environ, **settings})
        if wait:
            self.wait()

    def wait(self):
        """Until it takes files. It holds back all but the first for 15 s after its start."""
        self._wait_until(self._takes_a_file)

    def close(self):
        super().close()
        for port in self._ports:  # It has no option for where these go.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)

    def publish(self, path):
        """The URL of a copy of a file or folder."""
        from concurrent.futures import ThreadPoolExecutor

        path = Path(path).absolute()
        top = f"{next(self._numbers)}/{path.name}"
        copies = {top: path} if path.is_file() else {}
        for folder, _, names in os.walk(path, followlinks=True):
            for file in (Path(folder, name) for name in names):
                copies[f"{top}/{file.relative_to(path)}"] = file
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda key: self.put(key, copies[key].read_bytes()), copies))
        return f"s3://{BUCKET}/{top}"

    def put(self, name, data):
        """Write an object, named by its key or its URL."""
        self.store.put(name.removeprefix(f"s3://{BUCKET}/"), data, use_multipart=False)

    def _takes_a_file(self):
        from obstore.exceptions import BaseError

        if not _answers(self.port):
            return False
        try:
            self.put("ready", b"ready")  # An administrator's first write makes the bucket.
        except (BaseError, OSError):
            return False
        return True


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Request(NamedTuple):
    method: str
    target: str
    headers: dict  # Names are in lower case.


class Cut(NamedTuple):
    """Reset the connection after this many bytes of the body, or with None before the head."""

    after: int | None = None


class Stall(NamedTuple):
    """Fall silent after this many bytes of the body, or with None before the head."""

    after: int | None = None


class Proxy:
    """Stands before the server at `upstream`, counts what passes, and does harm on request.

    A fault is a status such as 503, a `Cut`, a `Stall`, the bytes of a whole answer, or None.
    Each request takes the next of `inject(...)`, or else `rule(request)`. For S3, set
    AWS_ENDPOINT_URL to `url`; for HTTP, use `through(url)`.
    """

    def __init__(self, upstream, delay=0.0):
        self.upstream, self.delay = upstream, delay
        self.rule = lambda request: None
        self._faults = collections.deque()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._clients = set()
        self._waiting = 0
        self.reset()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        """Start counting again."""
        self.requests = []
        self.bytes = 0  # Of bodies, towards clients.
        self.connections = 0
        self.most_at_once = 0  # Requests that were within their delay together.

    def inject(self, *faults):
        self._faults += faults

    def through(self, url):
        return url.replace(self.upstream, self.url)

    def drop_connections(self):
        for client in list(self._clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_connections()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                self._clients.add(client)
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(self._clients.discard, stack.enter_context(client))
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Loopback's own buffers would take megabytes that the client never reads.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 * 1024)
            asked = stack.enter_context(client.makefile("rb"))
            server = answers = None
            while head := _read_head(asked):
                request = Request(*head.decode().split()[:2], _headers(head))
                body = b"".join(_body(asked, request.headers, request=True))
                fault = self._admit(request)
                if isinstance(fault, int):
                    client.sendall(b"HTTP/1.1 %d Injected\r\nContent-Length: 0\r\n\r\n" % fault)
                    continue
                if isinstance(fault, bytes):
                    client.sendall(fault)
                    break
                if fault is not None and fault.after is None:
                    self._harm(client, fault)
                    break
                if server is None:
                    address = ("127.0.0.1", int(self.upstream.rpartition(":")[2]))
                    server = stack.enter_context(socket.create_connection(address))
                    answers = stack.enter_context(server.makefile("rb"))
                server.sendall(head + body)
                if not self._relay(answers, client, request, fault):
                    break

    def _admit(self, request):
        with self._lock:
            self.requests.append(request)
            fault = self._faults.popleft() if self._faults else self.rule(request)
            self._waiting += 1
            self.most_at_once = max(self.most_at_once, self._waiting)
        if self.delay:
            time.sleep(self.delay)
        with self._lock:
            self._waiting -= 1
        return fault

    def _relay(self, answers, client, request, fault):
        if not (head := _read_head(answers)):
            return False
        headers, sent = _headers(head), 0
        client.sendall(head)
        bodiless = request.method == "HEAD" or head[9:12] in (b"204", b"304")
        for chunk in () if bodiless else _body(answers, headers):
            harmed = fault is not None and sent + len(chunk) > fault.after
            chunk = chunk[: fault.after - sent] if harmed else chunk
            with self._lock:
                self.bytes += len(chunk)
            client.sendall(chunk)
            sent += len(chunk)
            if harmed:
                return self._harm(client, fault)
        return headers.get("connection") != "close"

    def _harm(self, client, fault):
        if isinstance(fault, Stall):
            self._closed.wait()
        elif fault.after is None:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _read_head(stream):
    lines = []
    while (line := stream.readline()) not in (b"\r\n", b""):
        lines.append(line)
    return b"".join([*lines, line]) if line else b""


def _headers(head):
    return {k.lower(): v for k, v in re.findall(r"\n([^:\s]+): *([^\r]*)", head.decode("latin-1"))}


def _body(stream, headers, request=False):
    """A body as it is on the wire, in pieces."""
    if headers.get("transfer-encoding") == "chunked":
        while line := stream.readline():
            yield line + stream.read((size := int(line, 16)) + 2)
            if not size:
                return
    left = int(headers.get("content-length", 0 if request else 1 << 62))
    while left and (chunk := stream.read1(min(left, 128 * 1024))):
        left -= len(chunk)
        yield chunk
