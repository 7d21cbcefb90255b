import functools
import json
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import uv

from installs import build_delta
from sandbox import engine_with, write

pytestmark = pytest.mark.slow


@pytest.fixture
def ready(gated):
    gated.start_on()
    message = "Tune <the> engine\n\nIt was slow.\n\nUpstream-Status: Pending"
    gated.add_patch("ours", engine_with(line_9="ours"), message=message)
    gated.save()
    return gated


def next_release(fork, number):
    fork.configure(f"number = {number - 1}", f"number = {number}")
    fork.save()
    fork.gate()


def test_pip_and_uv_install_from_the_index(ready):
    ready.gate()
    first = Path(ready.run("release").stdout.strip())
    next_release(ready, 2)
    folder = Path(ready.run("release").stdout.strip())

    (wheel,) = folder.glob("*.whl")
    version = wheel.name.split("-")[1]
    assert wheel.read_bytes() == (ready.root / "dist" / wheel.name).read_bytes()
    checked = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=folder, text=True)
    assert {line.removesuffix(": OK") for line in checked.splitlines()} == {
        wheel.name,
        f"{wheel.stem}.pyz",
        "NOTES.md",
        "constraints.txt",
        "gate-gpu.json",
        "gate-gpu.md",
        "release.json",
    }
    assert (folder / "constraints.txt").read_text() == f"vllm=={version}\n"
    notes = (folder / "NOTES.md").read_text()
    assert "| Tune &lt;the&gt; engine | It was slow. | Pending |" in notes
    assert "A GPU was part of the gate." in notes
    assert f"python {wheel.stem}.pyz" in notes
    assert (folder / f"{wheel.stem}.pyz").read_bytes() == build_delta(ready)[1].read_bytes()

    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        index = ("--index-url", f"http://127.0.0.1:{server.server_port}/simple/")
        installers = {
            "pip": (sys.executable, "-m", "pip", "install", "--disable-pip-version-check"),
            "uv": (uv.find_uv_bin(), "pip", "install", "--python", sys.executable),
        }
        for name, command in installers.items():
            for release in (first, folder):
                target = ready.folder / f"{name}-{release.name}"
                options = ("-c", first / "constraints.txt") if release == first else ()
                arguments = (*command, *index, "--target", target, *options, "vllm")
                subprocess.run(arguments, env=ready.env, check=True)
                wanted = (release / "constraints.txt").read_text().strip().replace("==", "-")
                assert (target / f"{wanted}.dist-info").is_dir()
        server.shutdown()


def test_the_notes_say_when_no_gpu_was_part_of_the_gate(ready):
    folder = Path(ready.run("gate").stdout.strip())
    verdict = (folder / "verdict.json").read_text().replace('"Stand-in"', "")
    write(folder, {"verdict.json": verdict})
    folder.rename(folder.with_name(folder.name.replace("gpu", "cpu")))
    notes = Path(ready.run("release").stdout.strip(), "NOTES.md").read_text()
    assert "No GPU was part of the gate" in notes


def test_refusals(ready):
    def refusal(*args, status=1):
        message = ready.fails("release", *args, status=status)
        assert not (ready.root / "dist/release").exists()
        return message

    assert "no wheel of this patchset" in refusal()
    wheel = ready.build()
    assert "has no verdict" in refusal()
    ready.settings(minimum=4)
    ready.gate(status=1)
    assert "patchset/gate.toml" in refusal()
    ready.save()
    assert "failed the gate" in refusal()
    ready.settings()
    ready.save()
    ready.gate()

    (file,) = (ready.root / "dist").glob("gate/*/verdict.json")
    verdict = file.read_text()
    for damaged in (verdict[:99], verdict.replace('"settings"', '"x"'), '{"format": 2}', "[]"):
        file.write_text(damaged)
        assert "is damaged, or was written by a newer" in refusal(status=2)
    file.write_text(verdict)
    original = wheel.read_bytes()
    wheel.write_bytes(original + b"\0")
    assert "has no verdict" in refusal()
    wheel.write_bytes(original)
    write(ready.root, {".git/info/exclude": "secret.py\n", "patchset/overlay/ours/secret.py": ""})
    assert "patchset/overlay/ours/secret.py" in refusal()
    write(ready.root, {"patchset/overlay/ours/secret.py": None})
    assert "release number 1" in refusal("--tag", "release-7", status=2)
    ready.git("tag", "release-1", "HEAD~1", cwd=ready.root)
    assert "already used: there is the tag release-1" in refusal()
    ready.git("tag", "-f", "release-1", cwd=ready.root)

    ready.run("release", "--tag", "release-1")
    assert "Set `number = 2`" in ready.fails("release", status=1)
    ready.settings(retries=1)
    ready.save()
    assert "has changed since the gate ran" in ready.fails("release", status=1)


def test_only_the_whole_gate_is_enough(ready):
    for flag in ("--quick", "--no-own"):
        ready.gate(flag)
        assert f"only a verdict from `gate {flag}`" in ready.fails("release", status=1)
    ready.gate()
    ready.gate("--quick")
    folder = Path(ready.run("release").stdout.strip())
    assert json.loads((folder / "gate-gpu.json").read_text())["partial"] == []


def test_releases_on_github_stay_in_the_index(ready):
    ready.stand_in_for_gh()
    assert "has no remote named origin" in ready.fails("release", "--github")
    for remote in ("origin", "upstream"):
        ready.git("remote", "add", remote, ready.folder / remote, cwd=ready.root)
    old = {"name": "vllm-1.whl", "browser_download_url": "https://forge.invalid/old.whl"}
    listed = {"tag_name": "release-1", "draft": False, "assets": [old | {"digest": "sha256:ab"}]}
    ready.set_github(ready.github | {"releases": [listed]})
    ready.gate()
    assert "GitHub's release-1" in ready.fails("release", "--github", status=1)
    next_release(ready, 2)
    ready.run("release", "--github")
    page = (ready.root / "dist/release/simple/vllm/index.html").read_text()
    assert '"https://forge.invalid/old.whl#sha256=ab"' in page
    assert '"https://forge.invalid/org/fork/releases/download/release-2/vllm-1.1.0%2B' in page

    ready.set_github(ready.github | {"private": True})
    shutil.rmtree(ready.root / "dist/release")
    ready.run("release", "--github")
    page = (ready.root / "dist/release/simple/vllm/index.html").read_text()
    assert '"../../release-1/vllm-1.whl#sha256=ab"' in page
    assert "forge.invalid" not in page
