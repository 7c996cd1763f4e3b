"""An HTTP file server on 127.0.0.1 that records requests and supports fault injection."""

import gzip
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, body, status=200, headers=None):
        self.server.bytes_sent += len(body)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def select_range(self, data):
        """Return the bytes of `data` that the request asks for, and the status."""
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return data[int(match[1]) : int(match[2]) + 1], 206
        return data, 200


class _FileHandler(Handler):
    def do_GET(self):
        server, name = self.server, unquote(self.path).lstrip("/")
        server.requested_paths.append(name)
        if status := server.get_error_status(name):
            return self.send_body(b"", status, server.error_headers)
        try:
            data, headers = (server.directory / name).read_bytes(), {}
        except OSError:
            return self.send_body(b"", 404)
        if server.has_gzip and "gzip" in self.headers.get("Accept-Encoding", ""):
            data, headers = gzip.compress(data, 1), {"Content-Encoding": "gzip"}
        body, status = self.select_range(data) if server.has_ranges else (data, 200)
        self.send_body(server.transform_body(name, body), status, headers)


@contextmanager
def run_server(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.url, server.bytes_sent = f"http://127.0.0.1:{server.server_port}", 0
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def serve_directory(directory):
    """Yield a running server. To inject faults, replace `get_error_status` or `transform_body`."""
    with run_server(_FileHandler) as server:
        server.directory, server.requested_paths = Path(directory), []
        server.has_ranges, server.has_gzip, server.error_headers = True, False, {}
        server.get_error_status = lambda name: None
        server.transform_body = lambda name, body: body
        yield server
