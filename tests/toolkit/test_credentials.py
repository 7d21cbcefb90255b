"""A password reaches the server that it is for, and no file or message."""

import base64
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import miniature
from sandbox import engine_with, snapshot
from vllm_fork import credentials
from vllm_fork.console import redact

PASSWORDS = ["hunter2", "hunter2/hunter3", "hunter2 hunter3", "hunter2#hunter3 /[?", "hunter2@x"]


class GitHandler(BaseHTTPRequestHandler):
    """Git's own server, behind a password."""

    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:hunter2/3').decode()}":
            self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
            return
        path, _, query = self.path.partition("?")
        env = self.server.env | {
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

    do_POST = do_GET


@pytest.fixture
def remote(fork):
    """The address of a private upstream with two tags, without and with its password."""
    for tag in ("first", "second"):
        fork.commit(tag, engine_with(line_1=tag), cwd=fork.source())
        fork.git("tag", tag, cwd=fork.source())
    fork.env["GIT_TERMINAL_PROMPT"] = "0"
    with ThreadingHTTPServer(("127.0.0.1", 0), GitHandler) as server:
        server.env = fork.env | {"GIT_PROJECT_ROOT": str(fork.folder)}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        public = f"http://127.0.0.1:{server.server_port}/{fork.source().name}/.git"
        yield public, public.replace("//", "//me:hunter2%2F3@")
        server.shutdown()


def files_with_the_password(*folders):
    return [name for each in folders for name, raw in snapshot(each).items() if b"hunter" in raw]


@pytest.mark.slow
def test_a_remotes_password_is_used_and_not_stored(fork, remote):
    public, private = remote
    assert "Cannot reach" in fork.fails("rebase", "--git", public, "--to", "first")

    rebased = fork.run("rebase", "--git", private, "--to", "first")
    new = fork.folder / "new"
    started = fork.run("init", new, "--git", private.replace("%2F", "/"), "--rev", "second")

    for root, done in (fork.root, rebased), (new, started):
        assert f'git = "{public}"' in (root / "patchset/fork.toml").read_text()
        assert f"the credentials for {public} are used now, but not stored" in done.stderr
        assert "hunter" not in done.stdout + done.stderr
    assert files_with_the_password(fork.root, new, fork.cache) == []


@pytest.mark.slow
def test_a_fork_toml_that_holds_a_password_still_works_and_passes_it_on_to_nothing(fork, remote):
    public, private = remote
    fork.pin_to_git(private, fork.git("rev-parse", "first", cwd=fork.source()).strip(), "first")
    fork.run("sync")
    assert "fork.toml holds credentials for" in fork.run("rebase", "--to", "second").stderr
    fork.run("init", fork.folder / "new")
    holders = {".git/vllm-fork/replaced/fork.toml", "patchset/fork.toml"}
    assert set(files_with_the_password(fork.root)) == holders
    assert files_with_the_password(fork.folder / "new") == []

    fork.run("rebase", "--git", private.replace("%2F", "/"), "--to", "first")
    assert fork.report("status")["pins"]["vllm"]["git"] == public
    assert "hunter" not in (fork.patchset / "fork.toml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("password", PASSWORDS[1:4])
def test_an_index_password_with_raw_characters(cold, password):
    private = cold.index.url.replace("//", f"//me:{password}@")
    cold.env |= {"PIP_INDEX_URL": private, "PIP_EXTRA_INDEX_URL": f"{private} {private}"}
    assert "404" in cold.fails("add", private.replace("simple/", "x.patch"))
    cold.run("sync")
    cold.index.files.pop(miniature.WHEEL_NAME)
    message = cold.fails("build")
    assert "The package index at <main index> or at <extra index 1> does not have" in message
    assert "hunter" not in message


@pytest.mark.parametrize("password", [*PASSWORDS, "12/hunter2", "a@b/hunter2"])
def test_a_password_is_hidden_in_any_message(password):
    message = redact(f"Cannot reach http://me:{password}@host:1/simple: ask admin@host.")
    assert message.replace("...@", "") == "Cannot reach http://host:1/simple: ask admin@host."


@pytest.mark.parametrize(
    ("given", "escaped", "public"),
    [
        ("https://token@host/r.git", None, "https://host/r.git"),
        ("https://me:a%2Fb@host/feed@Local/", None, "https://host/feed@Local/"),
        ("https://me@corp:a/ b@[::1]:1", "https://me%40corp:a%2F%20b@[::1]:1", "https://[::1]:1"),
        ("ssh://git:hunter2@host/r.git", None, "ssh://git@host/r.git"),
        ("ssh://git@host:22/r.git", None, None),
        ("https://host:8443/feed@Local/", None, None),
        ("git@host:r.git", None, None),
        ("file:///home/me@corp/r.git", None, None),
    ],
)
def test_only_the_credentials_of_an_address_change(given, escaped, public):
    assert credentials.escape(given) == (escaped or given)
    assert credentials.remove(given) == (public or given)
