"""An HTTP server on loopback that serves bytes, supports ranges and injects failures."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DISCONNECT = "disconnect"


class FileServer(ThreadingHTTPServer):
    """Serves `files` by name.

    Attributes:
      files: the content of each file.
      failures: consumed by one request each. A status, or `DISCONNECT` to send half of the body.
      request_headers: the headers of each request.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.failures = []
        self.request_headers = []


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.request_headers.append(self.headers)
        failure = self.server.failures.pop(0) if self.server.failures else None
        content = self.server.files.get(self.path[1:])
        if content is None or isinstance(failure, int):
            self.send_error(failure or 404)
            return
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        is_partial = self.headers["If-Range"] == etag
        if is_partial:
            content = content[int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) :]
        self.send_response(206 if is_partial else 200)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if failure == DISCONNECT else content)


@contextlib.contextmanager
def serve_files(monkeypatch):
    """Starts a `FileServer`, and removes the delays between download attempts."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("iwml_jax.storage.download.RETRY_DELAYS_SECONDS", (0, 0, 0))
    with FileServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
