"""What actionlint and zizmor cannot know about the workflows."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import miniature
from actions_runner import Actions, evaluate
from larger_repository import LargerRepository
from private_services import ENCODED, LOGINS, PrivateServices, dependency
from sandbox import engine_with, snapshot, write
from vllm_fork.cli import cli

GITHUB = Path(__file__).parents[2] / ".github"
WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in GITHUB.glob("workflows/*.yml")}
RUNS_UPSTREAMS_CODE = re.compile(r"vllm-fork (gate|run|nightly (try|test))|--from-source|\.ci/run")


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_its_commands_exist(name):
    steps = (step for job in WORKFLOWS[name]["jobs"].values() for step in job["steps"])
    script = "\n".join(step.get("run", "") for step in steps)
    commands = re.findall(r"vllm-fork ((?:(?!\$\{)[^&;<\n])*)", script)
    assert commands
    for command, *arguments in map(shlex.split, commands):
        cli.commands[command].make_context(command, arguments)


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_no_secret_or_write_token_is_given_once_upstreams_code_has_run(name):
    exposed = 0
    for job in WORKFLOWS[name]["jobs"].values():
        steps = job["steps"]
        assert "secrets" not in str([WORKFLOWS[name]["env"], job.get("env")])
        assert re.search(r"vars\.RUNNER|matrix\.runner", job["runs-on"])
        risky = [n for n, step in enumerate(steps) if RUNS_UPSTREAMS_CODE.search(str(step))]
        if risky:
            exposed += 1
            assert job["permissions"] == {"contents": "read"}
            assert steps[0]["with"]["persist-credentials"] is False
            assert not re.search(r"github\.token|UPLOAD", str(job))
            assert "secrets." not in str(steps[risky[0] :])
    assert exposed


@pytest.mark.parametrize(
    ("private", "variables", "expected"),
    [
        (False, {}, {"attest-build-provenance"}),
        (False, {"ATTEST": "false", "PUBLISH_INDEX": "true"}, {"upload-pages-artifact", "index"}),
        (True, {}, set()),
        (True, {"PUBLISH_INDEX": "true"}, set()),
        (True, {"ATTEST": "true", "UPLOAD_URL": "x"}, {"attest-build-provenance", "upload"}),
    ],
)
def test_a_release_uses_only_what_the_repository_has(private, variables, expected):
    jobs = WORKFLOWS["release"]["jobs"]
    steps = (step for step in jobs["publish"]["steps"] if "uses" in step)
    parts = jobs | {re.search("/(.*)@", step["uses"])[1]: step for step in steps}
    contexts = {"vars": variables, "github": {"event": {"repository": {"private": private}}}}
    optional = {name: part["if"] for name, part in parts.items() if "if" in part}
    assert {name for name, rule in optional.items() if evaluate(rule, contexts)} == expected


@pytest.mark.parametrize(
    ("address", "password"),
    [
        ("https://forge.invalid/org/vllm.git", "read only"),
        ("https://forge.invalid/org/fork", "job-token"),
        ("https://elsewhere.invalid/org/vllm.git", None),
    ],
)
def test_each_token_goes_to_its_own_address_and_to_no_helper_of_the_runners(
    tmp_path, address, password
):
    write(tmp_path, {".gitconfig": "[credential]\nhelper = store\n"})
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_TERMINAL_PROMPT": "0",
        "GITHUB_SERVER_URL": "https://forge.invalid",
        "GITHUB_REPOSITORY": "org/fork",
        "SOURCE_TOKEN": "read only",
        "GH_TOKEN": "job-token",
    }
    script = f"echo url={address} | git credential fill | tee /dev/stderr | git credential approve"
    command = ["bash", GITHUB / "with-secrets", "sh", "-c", script]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert re.findall(r"(?m)^password=(.*)", done.stderr) == ([password] if password else [])
    assert snapshot(tmp_path).keys() == {".gitconfig"}


@pytest.mark.parametrize(
    ("secret", "expected"),
    [("main\n", "main,main,"), ("main one two", "main,main,one two"), ("a\r\nb\r\n", "a,a,b")],
)
def test_the_first_index_of_the_secret_is_the_main_one(secret, expected):
    script = 'printf %s "$PIP_INDEX_URL,$UV_DEFAULT_INDEX,$PIP_EXTRA_INDEX_URL"'
    command = ["bash", GITHUB / "with-secrets", "sh", "-c", script]
    env = {"PATH": os.environ["PATH"], "INDEX_URL": secret}
    assert subprocess.check_output(command, env=env, text=True) == expected


@pytest.mark.parametrize(
    ("event", "result", "states"),
    [
        ("workflow_dispatch", "success", ["pending", "success"]),
        ("workflow_dispatch", "failure", ["pending", "failure"]),
        ("pull_request", "success", []),
    ],
)
def test_a_dispatched_run_of_ci_shows_on_its_commit(gated, event, result, states):
    gated.stand_in_for_gh()
    gated.run("workflows")
    gated.save()

    Actions(gated, gated.root, {}, {}, None).run("ci.yml", event=event, results={"test": result})

    jobs, head = WORKFLOWS["ci"]["jobs"], gated.git("rev-parse", "HEAD", cwd=gated.root).strip()
    assert [(s["commit"], s["context"], s["state"]) for s in gated.github.get("statuses", [])] == [
        (head, jobs["test"]["name"], state) for state in states
    ]
    assert "always()" in jobs["report"]["if"]  # Or GitHub would skip it after a failure.


@pytest.fixture
def build_log(cold):
    """The index has `unbuilt` only as source. Its build code makes this file."""
    log = cold.folder / "build-code-ran"
    project = '[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]'
    files = {
        "PKG-INFO": "Metadata-Version: 2.1\nName: unbuilt\nVersion: 1\n",
        "pyproject.toml": project,
        "b.py": f"open({str(log)!r}, 'w')",
    }
    cold.index.files["unbuilt-1.tar.gz"] = miniature.source_archive("unbuilt-1", files)
    return log


@pytest.mark.parametrize(
    ("secret", "requirement"),
    [
        ("SOURCE_TOKEN", "unbuilt"),
        ("INDEX_URL", "unbuilt@{site}/files/unbuilt-1.tar.gz"),
        ("GH_TOKEN", "unbuilt"),
        (None, "unbuilt"),
    ],
)
def test_no_dependency_of_vllm_is_built_with_a_secret(fork, build_log, secret, requirement):
    """`make test-lower-bounds` runs this with a uv that ignores UV_NO_BUILD."""
    requirement = requirement.format(site=fork.index.url.removesuffix("/simple/"))
    wheel = miniature.official_wheel(requires="")
    fork.publish(miniature.WHEEL_NAME, wheel)
    fork.pretend_to_have_a_gpu()
    env = fork.env | {"GITHUB_SERVER_URL": "https://forge.invalid", "GITHUB_REPOSITORY": "org/fork"}
    if secret:
        env[secret] = fork.index.url
    run = [sys.executable, "-m", "vllm_fork", "run", "--with", requirement, "vllm"]

    command = ["bash", GITHUB / "with-secrets", *run]
    done = subprocess.run(command, env=env, cwd=fork.root, capture_output=True, text=True)

    assert "unbuilt" in done.stderr
    assert build_log.exists() == (secret is None), done.stderr


@pytest.mark.slow
def test_no_dependency_of_the_toolkit_is_built_with_a_secret(cold, build_log):
    env = cold.env | {"INDEX_URL": cold.index.url}
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--dry-run"]

    command = ["bash", GITHUB / "with-secrets", *pip, "unbuilt"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)

    assert not build_log.exists()
    assert "No matching distribution found for unbuilt" in done.stderr


@pytest.mark.parametrize("options", [[], ["--enterprise-server"]], ids=["cloud", "server"])
def test_actionlint_accepts_the_workflows_of_a_sub_folder(fork, options):
    if not (actionlint := shutil.which("actionlint")):
        pytest.skip("actionlint is not installed")
    company = LargerRepository(fork)
    company.take("third party/c++")
    assert fork.run("workflows", *options).stdout.count(".yml\n") == len(WORKFLOWS)
    subprocess.run([actionlint], cwd=company.top, check=True)


def test_the_workflows_for_enterprise_server_name_nothing_that_it_lacks(fork):
    fork.run("workflows", "--enterprise-server")
    text = "".join(path.read_text() for path in fork.root.glob(".github/workflows/*"))
    assert set(re.findall(r"uses: (.*)@\w+ # (v\d+)", text)) == {
        ("actions/checkout", "v7"),
        ("actions/download-artifact", "v3"),
        ("actions/upload-artifact", "v3"),
    }
    assert not re.search("(?i)attest|id-token|pages|pattern:|merge-multiple", text)


@pytest.mark.long
def test_a_private_toolkit_is_installed_with_the_secrets(cold):
    services, source = PrivateServices(cold), cold.folder / "toolkit"
    ((name, wheel),) = dependency(os.devnull).items()
    cold.index.files[name] = wheel
    backend = f"import shutil\ndef build_wheel(to, *_): shutil.copy({name!r}, to); return {name!r}"
    project = '[build-system]\nrequires = ["private"]\nbuild-backend = "b"\nbackend-path = ["."]'
    cold.git("init", "-q", source, cwd=cold.folder)
    cold.commit("Start", {"pyproject.toml": project, "b.py": backend, name: wheel}, cwd=source)
    temp = cold.folder / "runner"
    env = cold.env | {
        "GIT_TERMINAL_PROMPT": "0",
        "GITHUB_PATH": str(cold.folder / "path"),
        "GITHUB_SERVER_URL": services.url,
        "INDEX_URL": f"{services.url}/index/".replace("//", f"//{LOGINS['index']}@"),
        "RUNNER_TEMP": str(temp),
        "SOURCE_TOKEN": "hunter4",
        "TOOLKIT": f"git+{services.url}/git/toolkit/.git",
    }

    command = ["bash", GITHUB / "with-secrets", "bash", GITHUB / "prepare"]
    subprocess.run(command, env=env, cwd=cold.root, check=True)

    services.shutdown()
    assert list(temp.glob("toolkit/lib/*/site-packages/private.pth"))
    assert files_with_a_secret(cold.folder) == []


def files_with_a_secret(folder):
    secret = re.compile("|".join([r"hunter\d", *ENCODED.values()]).encode())
    return [name for name, raw in snapshot(folder).items() if secret.search(raw)]


@pytest.fixture
def private(gated):
    """A private repository, with the fork in `ml/vllm`. Its index and its upstream are private."""
    services, log = PrivateServices(gated), gated.notes / "password-in-reach"
    gated.start_on()
    shutil.copytree(gated.source(), gated.folder / "upstream")
    gated.add_patch("ours", engine_with(line_9="ours"))
    gated.settings(requirements=["private"])
    gated.index.files |= dependency(log)
    remote = f"{services.url}/git/upstream/.git"
    gated.git("config", "-f.gitmodules", "submodule.upstream.url", remote, cwd=gated.root)
    gated.stand_in_for_gh()
    gated.set_github(gated.github | {"private": True, "workflows": ["ml-vllm-ci.yml"]})
    company = LargerRepository(gated)
    company.take("ml/vllm")
    gated.run("workflows")
    company.save()

    def check_the_disk(machine):
        assert files_with_a_secret(machine) == []

    # A step with no secret finds an index that refuses it.
    gated.env |= {"PIP_INDEX_URL": f"{services.url}/closed/", "GIT_TERMINAL_PROMPT": "0"}
    variables = {"RUNNER": "ours", "SOURCE_HOST": services.url}
    variables["UPLOAD_URL"] = f"{services.url}/upload/"
    secrets = {
        "INDEX_URL": f"{services.url}/index/".replace("//", f"//{LOGINS['index']}@"),
        "SOURCE_TOKEN": "hunter4",
        "UPLOAD_USERNAME": "uploader",
        "UPLOAD_PASSWORD": "hunter3",
    }
    actions = Actions(gated, company.top, variables, secrets, check_the_disk)
    actions.uploads = services.uploads
    yield actions
    services.shutdown()
    services.server_close()
    assert not log.exists() or set(log.read_text().split()) == {"False"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[], pytest.param(["--enterprise-server"], marks=pytest.mark.long)], ids=str
)
def test_a_private_repositorys_sub_folder_releases_several_wheels(private, gated, options):
    gated.upstream("1.2.0")
    wheels = '[wheels.arm]\narch = "aarch64"\ngate = false\n[wheels.new]\nfor = "1.2.0"\n'
    write(gated.patchset, {"release.toml": f"format = 1\n{wheels}"})
    gated.run("workflows", "--force", *options)
    gated.save()
    gated.git("tag", tag := "ml-vllm-release-1", cwd=gated.root)

    private.run("ml-vllm-release.yml", tag)

    (release,) = gated.github["releases"]
    assert (release["tag_name"], release["latest"]) == (tag, False)
    files = {asset["name"]: Path(asset["file"]).read_bytes() for asset in release["assets"]}
    wheels = json.loads(files["release.json"])["wheels"]
    assert [(w["vllm"]["version"], w["architecture"], w["gated"]) for w in wheels] == [
        ("1.2.0", "x86_64", True),
        ("1.1.0", "aarch64", False),
    ]
    assert private.uploads == {wheel["name"]: files[wheel["name"]] for wheel in wheels}
    assert f"gh release download {tag} --repo https://forge.invalid/org/fork" in release["body"]
    assert not re.search("attest|pages", " ".join(private.actions))
    assert private.runners == ["ours"] * 4


@pytest.mark.slow
def test_a_private_repositorys_sub_folder_follows_upstream(private, gated, effort):
    gated.upstream("1.2.0", engine_with(line_10="theirs"))

    private.run("ml-vllm-nightly.yml")

    (request,) = gated.github["pr"]
    assert request["title"] == "ml/vllm: Rebase onto vLLM 1.2.0"
    branch = request["head"]
    assert branch == "ml-vllm-nightly-rebase"
    changed = gated.git("diff", "--name-only", "main", branch, cwd=private.origin).split()
    assert changed == ["ml/vllm/patchset/fork.toml", "ml/vllm/patchset/vllm/ours.patch"]
    config = tomllib.loads(gated.git("show", f"{branch}:{changed[0]}", cwd=private.origin))
    assert config["pins"]["vllm"]["version"] == "1.2.0"
    outcome = json.loads((gated.folder / "artifacts/nightly/outcome.json").read_text())
    assert outcome["warning"] == ""  # It would be null had upstream's remote refused the token.
    assert "False" in (gated.notes / "password-in-reach").read_text()
    if effort > 1:
        shutil.rmtree(gated.folder / "artifacts")
        private.run("ml-vllm-ci.yml", branch, "workflow_dispatch")
        assert [status["state"] for status in gated.github["statuses"]] == ["pending", "success"]
        assert list(gated.folder.glob("artifacts/gate/*/verdict.json"))
