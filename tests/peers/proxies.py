"""Stand-ins for what a client may find at its URL in place of vLLM. They listen on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

OTHER_LISTINGS = [
    ({"data": [{"id": "smol"}]}, "context length of 'smol'. If it is a proxy"),
    ({"models": ["smol"]}, "/v1/models is not a list of models"),
    (["smol"], "/v1/models is not a list of models"),
]
"""What other servers say at /v1/models, and the error that a client gives."""


def llama_swap(server):
    """As of llama-swap's v250, it lists the models itself and forwards all of /upstream/MODEL."""
    card = {"id": server.model, "object": "model", "created": 0, "owned_by": "llama-swap"}
    return _serve({"object": "list", "data": [card]}, {f"/upstream/{server.model}/": server.url})


def listing_only(listing):
    return _serve(listing, {})


@contextlib.contextmanager
def _serve(listing, routes):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content = self.answer(self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        def do_POST(self):
            self.do_GET()

        def answer(self, body):
            if self.path == "/v1/models":
                return 200, json.dumps(listing).encode()
            for prefix, upstream in routes.items():
                if self.path.startswith(prefix):
                    url = f"{upstream}/{self.path.removeprefix(prefix)}"
                    headers = {"Content-Type": "application/json"}
                    reply = requests.request(self.command, url, data=body, headers=headers)
                    return reply.status_code, reply.content
            return 404, b"404 page not found"

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()
