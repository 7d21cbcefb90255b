"""A package index on loopback that can be told to misbehave."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from miniature import RELEASES, sha256


class PackageIndex(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/simple/"
        self.files = dict(RELEASES)
        self.faults = {}  # File name: what goes wrong on each of the next requests for it.
        self.pages = {}  # Anything else that it serves, by path.
        self.lists_checksums = True
        self.stalled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are interrupted on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """uv asks whether it may read part of a wheel."""
        self.begin(200, 0)

    def do_GET(self):
        index = self.server
        if not self.path.startswith(("/simple/", "/files/")):
            page = index.pages.get(self.path, b"")
            self.begin(200 if page else 404, len(page))
            self.wfile.write(page)
            return
        kind, name = self.path.strip("/").split("/")
        if kind == "simple":
            links = [
                f'<a href="/files/{n}{f"#sha256={sha256(c)}" * index.lists_checksums}">{n}</a>'
                for n, c in index.files.items()
                if n.replace("_", "-").startswith(f"{name}-")
            ]
            self.begin(200 if links else 404, len(page := "".join(links).encode()))
            self.wfile.write(page)
            return
        content = index.files[name]
        fault = index.faults[name].pop(0) if index.faults.get(name) else None
        if isinstance(fault, int):
            self.begin(fault, 0)
            return
        if isinstance(fault, tuple):  # A status, and its Retry-After.
            self.begin(fault[0], 0, {"Retry-After": fault[1]})
            return
        self.begin(200, len(content))
        self.wfile.write(content[:100])
        if fault == "stall":
            index.stalled.set()
            index.resume.wait(60)
        if fault != "cut":
            self.wfile.write(content[100:][::-1] if fault == "garble" else content[100:])

    def begin(self, status, length, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, *args):
        pass
