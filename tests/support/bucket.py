"""A mock of the parts of Cloud Storage's JSON API that the project uses."""

import contextlib
import datetime
import email
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET_NAME = "bucket"


class Bucket(ThreadingHTTPServer):
    """Serves `gs://bucket` on loopback.

    Attributes:
      contents: the bytes of each object.
      resources: the JSON resource of each object.
      downloads: the name of each downloaded object, in order.
      read_only: whether writes return 403.
      failing_methods: the next request of each listed method commits, and then returns 503.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.contents = {}
        self.resources = {}
        self.downloads = []
        self.read_only = False
        self.failing_methods = []
        self._generations = itertools.count(1)

    def put(self, name, content, metadata=None):
        self.resources[name] = {
            "name": name,
            "size": str(len(content)),
            "updated": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "generation": str(next(self._generations)),
            "metadata": metadata,
        }
        self.contents[name] = content


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _parse_upload(self, body):
        """Returns the JSON resource and the content of a multipart upload."""
        header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        boundary = b"\r\n--" + email.message_from_bytes(header).get_boundary().encode()
        resource, content = (part.split(b"\r\n\r\n", 1)[1] for part in body.split(boundary)[:2])
        return json.loads(resource), content

    def _create_response(self):
        bucket = self.server
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        _, bucket_path, object_path = url.path.partition(f"/b/{BUCKET_NAME}/o")
        if not bucket_path:
            return 404, {}
        name = unquote(object_path[1:])
        if self.command == "POST":
            resource, content = self._parse_upload(body)
            name = resource["name"]
        generation = bucket.resources[name]["generation"] if name in bucket.contents else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {}
        if self.command != "GET" and bucket.read_only:
            return 403, {}
        if self.command == "POST":
            bucket.put(name, content, resource.get("metadata"))
        if not name:
            names = [
                key for key in list(bucket.contents) if key.startswith(query.get("prefix", ""))
            ]
            return 200, {"items": [bucket.resources[key] for key in names]}
        if name not in bucket.contents:
            return 404, {}
        if self.command == "DELETE":
            del bucket.contents[name]
        if self.command in bucket.failing_methods:
            bucket.failing_methods.remove(self.command)
            return 503, {}
        if query.get("alt") == "media":
            bucket.downloads.append(name)
            return 200, bucket.contents[name]
        return 200, bucket.resources[name]

    def do_GET(self):
        status, content = self._create_response()
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_DELETE = do_GET


@contextlib.contextmanager
def serve_bucket(monkeypatch, tmp_path):
    """Points the Cloud Storage client at a new `Bucket`, and local copies at `tmp_path`."""
    with Bucket() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("IWML_CACHE", str(tmp_path))
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
