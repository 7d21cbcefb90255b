"""What a company keeps behind passwords, on one loopback server: an index, uploads and git."""

import base64
import email
import io
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOGINS = {"index": "me:hunter2", "upload": "uploader:hunter3", "git": "x-access-token:hunter4"}
ENCODED = {name: base64.b64encode(login.encode()).decode() for name, login in LOGINS.items()}


class PrivateServices(ThreadingHTTPServer):
    def __init__(self, fork):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fork, self.url = fork, f"http://127.0.0.1:{self.server_port}"
        self.uploads = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        service, _, path = self.path[1:].partition("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Authorization"] != f"Basic {ENCODED.get(service)}":
            self.reply(401, b"", {"WWW-Authenticate": 'Basic realm="company"'})
        else:
            getattr(self, service)(path, body)

    do_HEAD = do_POST = do_GET

    def index(self, path, body):
        """The sandbox's files, in replies that invite a cache to keep the password."""
        name, files = path.strip("/"), self.server.fork.index.files
        links = (f'<a href="/index/{n}">{n}</a>' for n in files if n.startswith(f"{name}-"))
        headers = {"Cache-Control": "max-age=600", "Vary": "Authorization"}
        self.reply(200, files.get(name) or "".join(links).encode(), headers)

    def upload(self, path, body):
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        for part in email.message_from_bytes(head + body).walk():
            if part.get_filename():
                self.server.uploads[part.get_filename()] = part.get_payload(decode=True)
        self.reply(200, b"", {})

    def git(self, path, body):
        path, _, query = path.partition("?")
        env = self.server.fork.env | {
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROJECT_ROOT": str(self.server.fork.folder),
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
        }
        answer = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def dependency(log):
    """A wheel that notes, in any Python that starts with it, whether a password was in reach."""
    info, buffer = "private-1.dist-info", io.BytesIO()
    note = f"print('hunter' in str(os.environ), file=open({str(log)!r}, 'a'), flush=True)"
    files = {
        "private.pth": f"import os; {note}\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: private\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return {"private-1-py3-none-any.whl": buffer.getvalue()}
