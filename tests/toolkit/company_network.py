"""What stands between a company's machines and its packages, on loopback."""

import base64
import gzip
import io
import os
import select
import socket
import socketserver
import ssl
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import trustme

from miniature import sha256


def basic(login):
    return f"Basic {base64.b64encode(os.fsencode(login)).decode()}"


def plain_wheel(name, version):
    """The name and the bytes of a wheel whose module prints its version."""
    info, buffer = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(f"{name}.py", f"print('{name} {version}')\n")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        archive.writestr(f"{info}/METADATA", metadata)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return {f"{name}-{version}-py3-none-any.whl": buffer.getvalue()}


class Authority:
    """A company's certificate authority, with a server's and a client's certificate."""

    def __init__(self, folder):
        self.ca = trustme.CA()
        self.folder, self.bundle = folder / "authorities", folder / "authorities" / "ca.pem"
        self.client = folder / "client.pem"
        self.folder.mkdir()
        self.ca.cert_pem.write_to_path(self.bundle)
        self.ca.issue_cert("me@example.invalid").private_key_and_cert_chain_pem.write_to_path(
            self.client
        )
        self.server = self.ca.issue_cert("127.0.0.1")

    def context(self, needs_client):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.configure_cert(context)
        if needs_client:
            self.ca.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


class Server(ThreadingHTTPServer):
    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.host = f"127.0.0.1:{self.server_port}"
        self.root = f"{'https' if tls else 'http'}://{self.host}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients refuse its certificate on purpose."""


class PrivateIndex(Server):
    """Its links are absolute, and lead out of the index's own path."""

    def __init__(self, files, login=None, tls=None):
        super().__init__(_IndexHandler, tls)
        self.url = f"{self.root}/simple/"
        self.files, self.login = dict(files), login
        self.refusal = 401
        self.links_to = self.redirects_to = None
        self.lists_checksums = True
        self.gzip = None  # "label" calls a .tar.gz encoded; "all" compresses every answer.

    def with_login(self, login):
        return self.url.replace("//", f"//{login}@")


class _IndexHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server
        index.requests.append((self.path, self.headers["Authorization"]))
        kind, _, name = self.path.strip("/").partition("/")
        if index.login and self.headers["Authorization"] != basic(index.login):
            self.answer(index.refusal, headers={"WWW-Authenticate": 'Basic realm="index"'})
        elif kind != "files":
            prefix = f"{name}-" if kind == "simple" else ""
            links = [self.link(each) for each in index.files if each.startswith(prefix)]
            self.answer(200 if links else 404, "".join(links).encode())
        elif index.redirects_to:
            self.answer(302, headers={"Location": index.redirects_to + self.path})
        elif name not in index.files:
            self.answer(404)
        elif index.gzip == "label" and name.endswith(".gz"):
            self.answer(200, index.files[name], {"Content-Encoding": "gzip"})
        else:
            self.answer(200, index.files[name])

    do_HEAD = do_GET

    def link(self, name):
        index = self.server
        checksum = f"#sha256={sha256(index.files[name])}" if index.lists_checksums else ""
        return f'<a href="{index.links_to or index.root}/files/{name}{checksum}">{name}</a>'

    def answer(self, status, body=b"", headers=None):
        headers = {"Content-Type": "text/html", **(headers or {})}
        if self.server.gzip == "all" or (self.server.gzip and self.path.startswith("/simple/")):
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Proxy(Server):
    """An HTTP and SOCKS5 proxy. Whatever address is asked for, it leads to one server."""

    def __init__(self, target, login=None):
        super().__init__(_ProxyHandler)
        self.target, self.login = target, login


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        client, login = self.request, self.server.login
        head = client.recv(65536)
        if head.startswith(b"\5"):
            client.sendall(b"\5\0")
            head = client.recv(65536)
            reply, forwarded = b"\5\0\0\1" + bytes(6), b""
        elif login and basic(login).encode() not in head:
            client.sendall(b"HTTP/1.0 407 No\r\nProxy-Authenticate: Basic\r\n\r\n")
            return
        elif head.startswith(b"CONNECT"):
            reply, forwarded = b"HTTP/1.1 200 OK\r\n\r\n", b""
        else:
            url = head.split()[1]
            reply, forwarded = b"", head.replace(url, urlsplit(url).path, 1)
        self.server.requests.append(head)
        with socket.create_connection(self.server.target.server_address) as target:
            client.sendall(reply)
            target.sendall(forwarded)
            other = {client: target, target: client}
            while ready := select.select(list(other), [], [], 30)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other[ready[0]].sendall(data)
