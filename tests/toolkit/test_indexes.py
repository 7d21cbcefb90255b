"""An index that works with pip or uv works with the toolkit.

Each setting must let `run` download vLLM's wheel and have uv install another package. The tool
that the setting belongs to has to accept it too: uv always, and pip, which is slow, with --long.
"""

import os
import subprocess
import sys
from urllib.parse import quote

import certifi
import pytest
from uv import find_uv_bin

import miniature
from company_network import Authority, PrivateIndex, Proxy, basic, plain_wheel
from manual import ROOT
from sandbox import engine_with, snapshot, write

pytestmark = pytest.mark.slow

PASSWORD = "hunter2 /@:%"
LOGIN, ENCODED = f"me:{PASSWORD}", f"me:{quote(PASSWORD, safe='')}"
PIP_CONF, UV_TOML = "home/.config/pip/pip.conf", "home/.config/uv/uv.toml"
# A backend for the real `keyring` command.
KEYRING = """\
import os
from keyring import backend, credentials

class Backend(backend.KeyringBackend):
    priority = 1

    def get_password(self, service, user):
        if (service, user) == (os.environ["SERVICE"], "me"):
            return "hunter2"

    def get_credential(self, service, user):
        if password := self.get_password(service, user or "me"):
            return credentials.SimpleCredential("me", password)

    def set_password(self, *args):
        raise NotImplementedError
"""


class Company:
    def __init__(self, fork, long):
        self.fork, self.long, self.servers = fork, long, []
        fork.publish(miniature.WHEEL_NAME, miniature.official_wheel(requires=""))
        fork.pretend_to_have_a_gpu()
        self.files = fork.index.files | plain_wheel("private", "1.0")
        fork.env |= {"UV_HTTP_RETRIES": "0", "UV_CACHE_DIR": str(fork.folder / "cache" / "uv")}

    def start(self, server):
        self.servers.append(server)
        return server

    def index(self, files=None, **options):
        return self.start(PrivateIndex(self.files if files is None else files, **options))

    def set(self, settings, **values):
        """Take variables, and files by their path, in the place of the usual index."""
        del self.fork.env["PIP_INDEX_URL"]
        for name, text in settings.items():
            if "/" in name:
                write(self.fork.folder, {name: text.format(**values)})
            else:
                self.fork.env[name] = text.format(**values)

    def call(self, *command, **env):
        done = subprocess.run(
            command,
            cwd=self.fork.root,
            env=self.fork.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr.decode()

    def check(self, tool, version="1.0"):
        """Run the toolkit and then `tool`, and return the toolkit's messages."""
        fork = self.fork
        # The next case reuses this path, and within the same second it would get this bytecode.
        done = fork.run("run", "--stock", "--with", "private", "--", "python", "-Bm", "private")
        assert done.stdout == f"private {version}\n"
        assert "hunter" not in done.stderr
        stored = snapshot(fork.cache.parent)
        assert [name for name, content in stored.items() if b"hunter2" in content] == []
        install = ("pip", "install", "--target", fork.folder / "target", f"private=={version}")
        if tool == "uv":
            self.call(find_uv_bin(), *install, "--no-cache", "--python", sys.executable)
        elif tool == "pip" and self.long:
            pip = ROOT / ".venv/peers/pip/pip"
            self.call(sys.executable, pip, *install[1:], PIP_DISABLE_PIP_VERSION_CHECK="1")
        return done.stderr


@pytest.fixture
def company(cold, effort):
    made = Company(cold, effort > 1)
    yield made
    for server in made.servers:
        server.stop()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


def cases(**by_name):
    """Each name starts with the tool whose setting it is."""
    rows = [pytest.param(name.partition("_")[0], each, id=name) for name, each in by_name.items()]
    return pytest.mark.parametrize(("tool", "settings"), rows)


@cases(
    pip_url_wins_over_netrc={
        "PIP_INDEX_URL": "{private}",
        "home/.netrc": "machine 127.0.0.1 login me password old\n",
    },
    pip_file={PIP_CONF: "[install]\nindex_url = {private}"},
    uv_named_variable={
        "UV_DEFAULT_INDEX": "my-corp={url}",
        "UV_INDEX_MY_CORP_USERNAME": "me",
        "UV_INDEX_MY_CORP_PASSWORD": PASSWORD,
    },
    uv_named_in_a_file={
        UV_TOML: '[[index]]\nname = "corp"\nurl = "{url}"\ndefault = true\n',
        "UV_INDEX_CORP_USERNAME": "me",
        "UV_INDEX_CORP_PASSWORD": PASSWORD,
    },
    uv_project={
        "fork/pyproject.toml": '[[tool.uv.index]]\nurl = "{private}"\ndefault = true\n',
        UV_TOML: 'index-url = "{empty}"\n',
    },
)
def test_a_password(company, tool, settings):
    index = company.index(login=LOGIN)
    company.set(
        settings, url=index.url, private=index.with_login(ENCODED), empty=company.index({}).url
    )
    company.check(tool)


def test_a_token_alone(company):
    company.set({"PIP_INDEX_URL": company.index(login="hunter2:").with_login("hunter2")})
    company.check("pip")


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_password_beyond_ascii_as_uv_and_as_pip_send_it(company, encoding):
    index = company.index(login=os.fsdecode("me:é".encode(encoding)))
    company.set({"PIP_INDEX_URL": index.with_login("me:%C3%A9")})
    company.fork.run("sync")


def test_netrc(company):
    netrc = {"NETRC": "logins", "fork/logins": "machine 127.0.0.1 login me password hunter2"}
    company.set({"UV_INDEX_URL": company.index(login="me:hunter2").url, **netrc})
    company.check("uv")


def test_a_login_that_uv_keeps_for_a_server_that_hides_behind_404(company):
    index = company.index(login="me:hunter2")
    index.refusal = 404
    company.set({"UV_DEFAULT_INDEX": index.url})
    company.call(find_uv_bin(), "auth", "login", index.url, "--username=me", "--password=hunter2")
    company.check("uv")


@cases(
    pip_by_default_and_with_no_user={"PIP_INDEX_URL": "{url}", "SERVICE": "{url}"},
    uv_when_asked={
        UV_TOML: 'keyring-provider = "subprocess"\nindex-url = "{as_me}"',
        "PIP_KEYRING_PROVIDER": "disabled",
        "SERVICE": "{host}",
    },
)
def test_a_keyring(company, tool, settings):
    index, fork = company.index(login="me:hunter2"), company.fork
    write(fork.folder, {"plugins/company_keyring.py": KEYRING})
    fork.install_program("keyring", f'#!/bin/sh\nexec {sys.executable} -m keyring "$@"\n')
    fork.env["PYTHONPATH"] = str(fork.folder / "plugins")
    fork.env["PYTHON_KEYRING_BACKEND"] = "company_keyring.Backend"
    company.set(settings, url=index.url, as_me=index.with_login("me"), host=index.host)
    company.check(tool)


@pytest.mark.parametrize("way", ["links_to", "redirects_to"])
def test_a_password_stays_with_its_server(company, way):
    index, storage, extra = company.index(login=LOGIN), company.index(), company.index({})
    setattr(index, way, storage.root)
    company.set({"PIP_INDEX_URL": index.with_login(ENCODED), "UV_INDEX": extra.url})
    company.check(None)
    assert {sent for _, sent in storage.requests} == {sent for _, sent in extra.requests} == {None}


def test_two_feeds_on_one_server_each_get_their_own_password(company):
    index = company.index(login=LOGIN)
    other = index.with_login("you:other").replace("simple", "simple/other")
    company.set({"PIP_INDEX_URL": index.with_login(ENCODED), "UV_INDEX": other})
    company.fork.run("sync")
    first = dict(reversed(index.requests))
    assert first["/simple/other/vllm/"] == basic("you:other")
    assert first["/simple/vllm/"] == basic(LOGIN)


def test_a_wrong_password_is_named_and_not_shown(company):
    index = company.index(login="me:right")
    company.fork.run("run", "--stock", "true")
    company.set({"PIP_INDEX_URL": index.with_login(ENCODED)})
    ours = company.fork.fails("sync")
    assert "<main index> answered 401 Unauthorized.\nCheck the credentials" in ours
    uvs = company.fork.fails("run", "--stock", "--with", "private", "true")
    assert "401" in uvs
    assert "hunter" not in ours + uvs


@cases(
    pip_bundle_and_client={
        PIP_CONF: "[global]\nindex-url = {url}\ncert = {bundle}\nclient-cert = {client}\n"
    },
    pip_several_bundles={
        "PIP_INDEX_URL": "{url}",
        "SSL_CERT_FILE": "{bundle}",
        "REQUESTS_CA_BUNDLE": "{public}",
        "PIP_CLIENT_CERT": "{client}",
    },
    pip_trusted_host={
        "PIP_INDEX_URL": "{url}",
        "PIP_TRUSTED_HOST": "other.invalid 127.0.0.1",
        "PIP_CLIENT_CERT": "{client}",
    },
    uv_folder_and_client={
        "UV_DEFAULT_INDEX": "{url}",
        "SSL_CERT_DIR": "{folder}",
        "SSL_CLIENT_CERT": "{client}",
    },
    uv_insecure_host={
        "fork/uv.toml": 'index-url = "{url}"\nallow-insecure-host = ["{host}"]',
        "SSL_CLIENT_CERT": "{client}",
    },
)
def test_tls(company, authority, tool, settings):
    index = company.index(tls=authority.context(needs_client=True))
    company.set(settings, url=index.url, host=index.host, public=certifi.where(), **vars(authority))
    assert "arning" not in company.check(tool)


def test_tls_is_checked_for_all_but_the_trusted_host(company, authority):
    index, storage = (company.index(tls=authority.context(needs_client=False)) for _ in range(2))
    fork, index.redirects_to = company.fork, storage.root
    company.set({"PIP_INDEX_URL": index.url})
    assert "CERTIFICATE_VERIFY_FAILED" in fork.fails("sync")
    assert index.requests == []
    fork.env["UV_INSECURE_HOST"] = index.root
    message = fork.fails("sync")
    assert message.startswith(f"Cannot download {miniature.SOURCE_NAME}: [SSL: CERTIFICATE_VERIFY")
    assert "SSL_CERT_FILE or PIP_CERT" in message
    assert storage.requests == []

    pem = authority.bundle.read_bytes()
    write(fork.root, {"ca.pem": b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n").strip()})
    fork.env |= {"PIP_CERT": "ca.pem", "PIP_CLIENT_CERT": "absent.pem"}
    assert f"client certificate {fork.root}/absent.pem is missing" in fork.fails("sync")
    del fork.env["PIP_CLIENT_CERT"]
    fork.run("sync")


@cases(
    pip_wins_over_the_variable={
        PIP_CONF: "[global]\nindex-url = {url}\nproxy = {proxy}\n",
        "HTTPS_PROXY": "{closed}",
    },
    uv_variable={"UV_DEFAULT_INDEX": "{url}", "https_proxy": "{proxy}"},
    uv_file={UV_TOML: 'index-url = "{url}"\nhttps-proxy = "{proxy}"'},
    uv_socks={"UV_DEFAULT_INDEX": "{url}", "ALL_PROXY": "socks5://{host}"},
)
def test_a_proxy(company, authority, tool, settings):
    """The index's address is closed, and only the proxy knows the way."""
    index, closed = company.index(tls=authority.context(needs_client=False)), PrivateIndex({})
    closed.stop()
    proxy, index.links_to = company.start(Proxy(index, "me:hunter2/")), f"https://{closed.host}"
    company.set(
        settings | {"SSL_CERT_FILE": str(authority.bundle)},
        url=f"{index.links_to}/simple/",
        proxy=f"http://me:hunter2%2F@{proxy.host}",
        host=proxy.host,
        closed=closed.root,
    )
    company.check(tool)


def test_plain_http_goes_through_the_proxy_unless_no_proxy_names_the_host(company):
    index, fork = company.index(), company.fork
    proxy = company.start(Proxy(index))
    company.set({"PIP_INDEX_URL": index.url, "PIP_PROXY": proxy.host, "NO_PROXY": "127.0.0.1"})
    fork.run("sync")
    assert proxy.requests == []
    del fork.env["NO_PROXY"]
    fork.run("edit", "gemlite")
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("gzip", ["label", "all"])
def test_gzip_encoding(company, gzip):
    index = company.index(company.files | (new := miniature.release("1.1.0", {})))
    index.gzip, index.lists_checksums = gzip, False
    company.set({"PIP_INDEX_URL": index.url})
    company.fork.run("rebase")
    pins = (company.fork.patchset / "fork.toml").read_text()
    assert all(miniature.sha256(content) in pins for content in new.values())


@cases(
    pip_variable={"PIP_INDEX_URL": "{main}", "PIP_EXTRA_INDEX_URL": "{extra}"},
    uv_file={"UV_DEFAULT_INDEX": "{main}", UV_TOML: '[[index]]\nurl = "{extra}"'},
)
def test_an_extra_index_adds_its_packages_and_releases(company, tool, settings):
    files = miniature.release("1.1.0", engine_with(line_1="new")) | plain_wheel("private", "1.0")
    extra = company.index(files, login=LOGIN)
    company.set(settings, main=company.fork.index.url, extra=extra.with_login(ENCODED))
    company.check(tool)
    company.fork.run("rebase")
    assert company.fork.report("status")["pins"]["vllm"]["version"] == "1.1.0"


@pytest.mark.parametrize(
    ("variable", "tool", "version"),
    [("PIP_EXTRA_INDEX_URL", "pip", "2.0"), ("UV_INDEX", "uv", "1.0")],
)
def test_a_package_on_two_indexes_is_chosen_as_that_tool_would(company, variable, tool, version):
    main = company.index(company.fork.index.files | plain_wheel("private", "2.0"))
    extra = company.index(plain_wheel("private", "1.0"))
    company.set({"PIP_INDEX_URL": main.url, variable: extra.url, "UV_INDEX_URL": main.url})
    company.check(tool, version)


def test_pips_extra_index_comes_after_uvs_and_the_main_one(company):
    main, uvs, pips = company.index(), company.index({}), company.index(plain_wheel("private", "2"))
    settings = {"PIP_INDEX_URL": main.url, "PIP_EXTRA_INDEX_URL": pips.url}
    company.set(settings | {UV_TOML: f'[[index]]\nurl = "{uvs.url}"'})
    company.check(None, "1.0")
    assert ("/simple/private/", None) in uvs.requests


@pytest.mark.parametrize(("is_on_index", "version"), [(True, "1.0"), (False, "2.0")])
def test_pips_links_serve_what_no_index_has(company, is_on_index, version):
    write(company.fork.folder / "wheels", plain_wheel("private", "2.0"))
    index = company.index() if is_on_index else company.fork.index
    company.set({"PIP_INDEX_URL": index.url, "PIP_FIND_LINKS": "../wheels"})
    company.check("pip", version)


def test_no_other_index_answers_for_uvs_when_it_is_down(company):
    company.fork.run("run", "--stock", "true")
    closed = PrivateIndex({})
    closed.stop()
    company.set({"UV_DEFAULT_INDEX": closed.url, "PIP_EXTRA_INDEX_URL": company.index().url})
    assert "<main index>" in company.fork.fails("run", "--stock", "--with", "private", "true")


def test_an_index_of_pips_that_is_down_is_left_out(company):
    closed = PrivateIndex({})
    closed.stop()
    index = company.index(company.files | miniature.release("1.1.0", {}))
    company.set({"PIP_INDEX_URL": index.url, "PIP_EXTRA_INDEX_URL": closed.url, "PIP_RETRIES": "0"})
    warning = "warning: Cannot reach the package index at <extra index 1>"
    assert company.check("pip").count(warning) == 1


def test_an_index_that_fails_is_named_when_releases_are_listed(company):
    company.fork.release("1.1.0", {})
    company.fork.env["UV_INDEX"] = company.index(login=LOGIN).url
    assert "<extra index 1> answered 401" in company.fork.run("rebase", "--check").stderr


@cases(
    pip_folder_of_files={"PIP_NO_INDEX": "yes", "PIP_FIND_LINKS": "../wheels"},
    uv_page_of_links={"fork/uv.toml": 'no-index = true\nfind-links = ["{root}/all"]'},
    uv_folder_as_an_index={"UV_DEFAULT_INDEX": "../simple"},
)
def test_files_without_an_index_server(company, tool, settings):
    for name, content in company.files.items():
        page = company.fork.folder / "simple" / name.partition("-")[0] / "index.html"
        links = (
            page.read_text() if page.exists() else ""
        ) + f'<a href="../../wheels/{name}">{name}</a>'
        write(company.fork.folder, {f"wheels/{name}": content, page: links})
    company.set(settings, root=company.index().root)
    company.check(tool)


def test_a_server_cannot_link_to_a_local_file(company):
    index = company.index()
    write(company.fork.folder / "files", company.files)
    index.links_to = company.fork.folder.as_uri()
    company.set({"PIP_INDEX_URL": index.url})
    assert "does not have the source archive" in company.fork.fails("sync")


def test_an_index_name_that_uv_refuses(company):
    company.set({UV_TOML: '[[index]]\nname = "our index"\nurl = "http://127.0.0.1:1/"'})
    assert "$.index[0].name" in company.fork.fails("sync")


def test_a_pip_conf_as_windows_saves_it_and_a_broken_one(company):
    index = company.index(login=LOGIN)
    company.set({PIP_CONF: f"index-url = {index.with_login(ENCODED)}\n"})
    message = company.fork.fails("sync")
    assert f"{PIP_CONF}, line 1, is not a valid pip configuration" in message
    assert "hunter" not in message
    write(company.fork.folder, {PIP_CONF: f"\ufeff[global]\r\nindex-url={index.with_login(LOGIN)}"})
    company.fork.run("sync")
