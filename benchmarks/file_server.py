"""Serves a directory on localhost, as a web server and as a read-only S3, with latency and faults to order.

`python -m benchmarks.file_server DIRECTORY SECONDS` prints its address, and runs until its input is closed.
"""

import contextlib
import html
import http.server
import pathlib
import re
import socket
import struct
import sys
import threading
import time
import urllib.parse

# So that no cloud client looks for credentials, or for its provider, anywhere but here.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "made-up-id",
    "AWS_SECRET_ACCESS_KEY": "made-up-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "*",
}


class FileServer(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may name what goes wrong with a request. Each directory in `root` is also a bucket."""

    request_queue_size = 512

    def __init__(self, root, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.latency, self.url = pathlib.Path(root), latency, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.requests, self.closing = [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path, query = self.server.root / urllib.parse.unquote(url.path[1:]), dict(urllib.parse.parse_qsl(url.query))
        self.server.requests.append((self.command, self.path, self.headers.get("Authorization")))
        time.sleep(self.server.latency)
        match fault := self.server.fault(self.command, self.path):
            case "throttle":
                self._send(503, b"<Error><Code>SlowDown</Code></Error>", "application/xml")
            case int():
                self._send(fault)
            case (int(status), str(wait)):
                self._start(status, 0, Retry_After=wait)
            case "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()
                self.close_connection = True
            case "stall":
                self.server.closing.wait()
                self.close_connection = True
            case _ if "list-type" in query:
                self._send(200, _bucket_listing(path, query.get("prefix", "")), "application/xml")
            case _ if path.is_file():
                self._send_file(path, fault)
            case _ if path.is_dir() and path.parent == self.server.root and self.headers.get("X-Amz-Date"):
                self._send(200)
            case _ if path.is_dir() and not self.headers.get("X-Amz-Date"):
                names = [urllib.parse.quote(each.name) + "/" * each.is_dir() for each in path.iterdir()]
                links = "".join(f'<a href="{name}">{name}</a>' for name in ("../", "?C=N", *names))
                self._send(200, links.encode(), "text/html")
            case _:
                self._send(404, b"<Error><Code>NoSuchKey</Code></Error>", "application/xml")

    do_HEAD = do_GET

    def _start(self, status, length, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _send(self, status, body=b"", kind="text/plain"):
        self._start(status, len(body), Content_Type=kind)
        if self.command == "GET":
            self.wfile.write(body)

    def _send_file(self, path, fault):
        size, wanted = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        headers = {"ETag": _tag(path), "Content_Type": "application/octet-stream"}
        start, stop, status = 0, size, 200
        if wanted and fault != "no ranges":
            start, stop, status = int(wanted[1]), min(int(wanted[2]) + 1, size), 206
            if start >= size:
                return self._send(416, b"<Error><Code>InvalidRange</Code></Error>", "application/xml")
            stop -= (stop - start) // 2 * (fault == "short")  # An honest answer, with fewer bytes than were asked for.
            headers["Content_Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._start(status, stop - start, **headers)
        if self.command == "GET" and stop > start:
            self.close_connection = fault == "cut"
            with path.open("rb") as file:
                self.connection.sendfile(file, start, max((stop - start) // (1 + self.close_connection), 1))


def _tag(path):
    return f'"{path.stat().st_mtime_ns:x}"'


def _bucket_listing(bucket, prefix):
    parts = []
    for path in sorted((bucket / prefix).iterdir()) if (bucket / prefix).is_dir() else ():
        key = html.escape(prefix + path.name)
        if path.is_dir():
            parts.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
        else:
            parts.append(
                f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size><ETag>{_tag(path)}</ETag></Contents>"
            )
    return f"<ListBucketResult><KeyCount>{len(parts)}</KeyCount>{''.join(parts)}</ListBucketResult>".encode()


if __name__ == "__main__":
    with FileServer(sys.argv[1], float(sys.argv[2])) as server:
        print(server.url, flush=True)
        sys.stdin.read()
