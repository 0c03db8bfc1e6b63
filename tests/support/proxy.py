"""An HTTP proxy on loopback that counts bytes and injects faults."""

import collections
import contextlib
import dataclasses
import http.client
import http.server
import json
import socket
import struct
import threading
import urllib.parse

_HOP_HEADERS = {"connection", "content-length", "expect", "transfer-encoding"}


class Proxy:
    """Stands in front of a bucket's server, and is a context manager.

    A fault is an HTTP status to answer with, a status and a message in GCS's form, or one of:
      "reset"     resets the connection without forwarding
      "lose_ack"  forwards, then resets without answering
      "silent"    neither forwards nor answers
      "corrupt"   flips a bit of the request's body
      "cut"       sends half of the answer's body
    """

    def __init__(self, bucket):
        self.uploaded_bytes = 0
        self.downloaded_bytes = 0
        self.requests = 0
        self.paths = []
        self.outage = None
        """A fault for every request, for as long as it is set."""
        self.media_headers = []
        """Headers to add to each download of an object from GCS."""
        self._faults = {"upload": collections.deque(), "download": collections.deque()}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._upstream = urllib.parse.urlsplit(bucket.endpoint).netloc
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.bucket = dataclasses.replace(bucket, endpoint=endpoint)
        """The same bucket, reached through the proxy."""

    def fail_uploads(self, *faults):
        """Gives each of the next uploads one of `faults`. None lets one through."""
        self._faults["upload"].extend(faults)

    def fail_downloads(self, *faults):
        self._faults["download"].extend(faults)

    @property
    def faults_left(self):
        return sum(map(len, self._faults.values()))

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def _admit(self, method, path, body):
        with self._lock:
            self.requests += 1
            self.paths.append(path)
            self.uploaded_bytes += len(body)
            faults = self._faults["upload" if method in ("PUT", "POST") else "download"]
            return self.outage or (faults.popleft() if faults else None)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients that hang up are what these tests are about."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server.proxy
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return self.reset()
        fault = proxy._admit(self.command, self.path, body)
        if isinstance(fault, int):
            return self.answer(fault, [], b"")
        if isinstance(fault, tuple):
            error = {"error": {"code": fault[0], "message": fault[1]}}
            return self.answer(fault[0], [], json.dumps(error).encode())
        if fault == "silent":
            self.rfile.read(1)  # Returns when the client gives up.
        if fault in ("reset", "silent") or proxy._closing.is_set():
            return self.reset()
        if fault == "corrupt":
            body = bytearray(body)
            body[len(body) * 3 // 4] ^= 1
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS}
        with contextlib.closing(http.client.HTTPConnection(proxy._upstream)) as upstream:
            upstream.request(self.command, self.path, body or None, headers)
            response = upstream.getresponse()
            content = response.read()
        if fault == "lose_ack":
            return self.reset()
        with proxy._lock:
            proxy.downloaded_bytes += len(content)
        more = proxy.media_headers if "alt=media" in self.path else []
        self.answer(response.status, response.getheaders() + more, content, cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content, cut=False):
        self.send_response_only(status)
        length = len(content)
        for name, value in headers:
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
            elif name.lower() == "content-length" and self.command == "HEAD":
                length = value
        self.send_header("Content-Length", length)
        self.end_headers()
        if content:
            self.wfile.write(content[: len(content) // 2] if cut else content)
        if cut:
            self.close_connection = True

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *arguments):
        pass
