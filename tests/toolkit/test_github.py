"""The real gh, with a stand-in for GitHub's API on a Unix socket."""

import json
import os
import shutil
import socketserver
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from sandbox import write
from vllm_fork.patchset.fork import Fork
from vllm_fork.release.github import GitHub

pytestmark = pytest.mark.skipif(not shutil.which("gh"), reason="gh is not installed")

SITE = "https://forge.invalid"
SCRIPTS = Path(__file__).parents[2] / ".github"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path, _, query = self.path.removeprefix("/api/v3").partition("?")
        self.server.requests.append((self.command, self.headers["Host"] + path, body))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        reply = {}
        if path.endswith("/graphql"):
            url = "{}/{owner}/{name}".format(SITE, **body["variables"])
            reply = {"data": {"repository": {"url": url, "hasIssuesEnabled": True}}}
        elif "page=2" in query.split("&"):
            reply = [{"tag_name": "release-1"}]
        elif path.endswith("/releases"):
            reply = [{"tag_name": "release-3", "body": "a\n\u2028b"}, {"tag_name": "release-2"}]
            self.send_header("Link", f'<{SITE}/api/v3{path}?page=2>; rel="next"')
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_PATCH = do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def requests(cold, monkeypatch):
    """What gh asks of a forge on which the user has a login, in a clone with two remotes."""
    with (
        tempfile.TemporaryDirectory() as folder,  # A socket's path must be short.
        socketserver.UnixStreamServer(f"{folder}/api", _Handler) as server,
    ):
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "config.yml": f'version: "1"\nhttp_unix_socket: {folder}/api\n',
            "hosts.yml": "forge.invalid:\n  user: me\n  oauth_token: token\n",
        }
        write(cold.folder / "home/.config/gh", settings)
        cold.install_program("ssh", "#!/bin/sh\necho hostname forge.invalid\n")
        cold.git("remote", "add", "upstream", f"{SITE}/vllm-project/vllm.git", cwd=cold.root)
        cold.git("config", "remote.upstream.gh-resolved", "base", cwd=cold.root)
        cold.env |= {"DO_NOT_TRACK": "1", "GH_NO_UPDATE_NOTIFIER": "1", "GH_REPO": "some/other"}
        monkeypatch.setattr(os, "environ", cold.env)
        yield server.requests
        server.shutdown()


@pytest.mark.parametrize("origin", [f"{SITE}/org/fork.git", "git@an-alias:org/fork"])
def test_gh_acts_on_the_repository_of_origin(cold, requests, origin):
    cold.git("remote", "add", "origin", origin, cwd=cold.root)

    github = GitHub.of(Fork.find(cold.root))
    releases = github.releases()
    github.edit_pull_request(7, "Title", "Body")

    assert (github.url, github.has_issues) == (f"{SITE}/org/fork", True)
    assert [release["tag_name"] for release in releases] == ["release-3", "release-2", "release-1"]
    assert requests[1:] == [
        *[("GET", "forge.invalid/repos/org/fork/releases", {})] * 2,
        ("PATCH", "forge.invalid/repos/org/fork/pulls/7", {"title": "Title", "body": "Body"}),
    ]


def test_the_status_of_a_commit(cold, requests):
    env = cold.env | {"GITHUB_REPOSITORY": "org/fork", "GITHUB_SERVER_URL": SITE}
    env |= {"GH_TOKEN": "token", "GITHUB_RUN_ID": "5", "GITHUB_SHA": "abc"}
    command = ["bash", SCRIPTS / "with-secrets", "bash", SCRIPTS / "commit-status", "cancelled"]

    subprocess.run(command, env=env, cwd=cold.root, check=True)

    ((method, path, status),) = requests
    assert (method, path) == ("POST", "forge.invalid/repos/org/fork/statuses/abc")
    assert (status["state"], status["target_url"]) == ("error", f"{SITE}/org/fork/actions/runs/5")
