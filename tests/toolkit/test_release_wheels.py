"""A release of several wheels, and what it says of each."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv

from miniature import official_wheel
from sandbox import engine_with, members, write
from vllm_fork.build import version
from vllm_fork.patchset.fork import Fork

pytestmark = pytest.mark.slow

ARM = '[wheels.arm]\narch = "aarch64"\n'


def list_wheels(fork, tables):
    write(fork.patchset, {"release.toml": f"format = 1\n{tables}"})


@pytest.fixture
def ready(gated):
    gated.start_on()
    gated.add_patch("ours", engine_with(line_9="ours"))
    gated.save()
    return gated


def test_named_wheels_need_one_verdict_and_the_notes_say_whose_it_is(ready):
    arm, x86 = ready.build("--arch", "aarch64"), ready.build()
    assert "has no verdict" in ready.fails("release", arm, x86, status=1)
    verdict = Path(ready.run("gate").stdout.strip())
    assert f"{arm.name} has no verdict" in ready.fails("release", arm, status=1)
    copy = Path(shutil.copy(x86, ready.folder))
    copy.write_bytes(x86.read_bytes() + b"\0")
    assert "have one name, but differ" in ready.fails("release", x86, copy)
    shutil.copy(x86, copy)

    done = ready.run("release", arm, copy, x86)

    folder = Path(done.stdout.strip())
    assert f"{arm.name} has not passed the gate" in done.stderr
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder, check=True)
    first, second = json.loads((folder / "release.json").read_text())["wheels"]
    assert (first["name"], first["gated"]) == (x86.name, True)
    (gate,) = first["gates"]
    assert (gate["hardware"]["gpus"], gate["verdict"]) == (["Stand-in"], "gate-gpu.json")
    assert (folder / gate["verdict"]).read_text().strip() == (verdict / "verdict.json").read_text()
    assert (second["name"], second["gated"], second["gates"]) == (arm.name, False, [])
    assert [first["delta"], second["delta"]] == [f"{x86.stem}.pyz", f"{arm.stem}.pyz"]
    assert (folder / first["delta"]).read_bytes() != (folder / second["delta"]).read_bytes()
    notes = (folder / "NOTES.md").read_text()
    assert f"| {x86.name} | 1.1.0 | x86_64 | (default) | Stand-in |" in notes
    assert f"| {arm.name} | 1.1.0 | aarch64 | (default) | Not gated |" in notes
    assert (folder.parent / "simple/vllm/index.html").read_text().count("#sha256=") == 2


@pytest.mark.long
def test_a_wheel_from_source_is_released_without_a_delta(ready):
    """Its manifest stands in for a compiler."""
    spliced, mode = ready.build("--arch", "aarch64"), "extensions: a compiler"
    manifest = json.loads(members(spliced)["dist-info/fork-manifest.json"])
    manifest["build"]["mode"] = mode
    manifest["digest"] = version.digest(Fork.find(ready.root).load(), mode)
    compiled = ready.folder / spliced.name
    with zipfile.ZipFile(compiled, "w") as archive:
        archive.writestr("vllm.dist-info/fork-manifest.json", json.dumps(manifest))
    ready.gate()
    gated = ready.build()

    done = ready.run("release", gated, compiled)

    folder = Path(done.stdout.strip())
    assert [path.stem for path in folder.glob("*.pyz")] == [gated.stem]
    assert json.loads((folder / "release.json").read_text())["wheels"][1]["delta"] is None
    for text in done.stderr, (folder / "NOTES.md").read_text():
        assert text.count("A build from source has no delta") == 1


def test_listed_wheels_need_their_verdicts(ready):
    list_wheels(ready, f"[wheels.default]\n{ARM}")
    assert "patchset/release.toml" in ready.fails("release", status=1)
    ready.save()
    ready.gate()
    assert "lacks `wheels.arm`" in ready.fails("release", status=1)
    assert "aarch64.whl has no verdict" in ready.fails("release", "--build", status=1)

    list_wheels(ready, f"[wheels.default]\n{ARM}gate = false\n")
    ready.save()
    record = ready.report("release")

    assert record == json.loads((ready.root / "dist/release/release-1/release.json").read_text())
    assert [wheel["architecture"] for wheel in record["wheels"]] == ["x86_64", "aarch64"]


def test_each_kind_of_variant_has_its_own_files_and_an_installer_can_choose_it(ready):
    ready.add_patch("extra", {"vllm/extra.py": "extra = 1\n"})
    with (ready.patchset / "fork.toml").open("a") as config:
        config.write('[features.extra]\npatches = ["vllm/extra.patch"]\n')
    ready.upstream("1.2.0")
    base = "vllm-1.1.0+cu129-cp38-abi3-manylinux_2_28_x86_64.whl"
    write(ready.root, {f"bases/{base}": official_wheel(version="1.1.0+cu129", requires="")})
    list_wheels(
        ready,
        '[wheels.slim]\nwithout = ["extra"]\n[wheels.default]\n'
        '[wheels.new]\nfor = "1.2.0"\ngate = false\n'
        f'[wheels.cuda]\nbase-wheel = "bases/{base}"\ngate = false\n',
    )
    ready.save()
    ready.gate()
    assert "`vllm-fork gate --without extra`" in ready.fails("release", status=1)
    ready.gate("--without", "extra")

    wheels = ready.report("release", "--build", cwd=ready.patchset)["wheels"]

    assert [(wheel["options"], wheel["gated"]) for wheel in wheels] == [
        ("", True),
        ("--only none", True),
        ("--for 1.2.0", False),
        (f"--base-wheel {base}", False),
    ]
    folder = ready.root / "dist/release/release-1"
    assert (folder / "NOTES.md").read_text().count("without these patches: vllm/extra.patch") == 1
    index = ("--index-url", (folder.parent / "simple").as_uri())
    for wheel in wheels:
        for gate in wheel["gates"]:
            verdict = json.loads((folder / gate["verdict"]).read_text())
            assert verdict["wheel"]["sha256"] == wheel["sha256"]
        target = ready.folder / wheel["version"]
        install = [uv.find_uv_bin(), "pip", "install", "--python", sys.executable, *index]
        choice = ["--target", target, "-c", folder / wheel["constraints"], "vllm"]
        subprocess.run([*install, *choice], env=ready.env, check=True)
        assert (target / f"vllm-{wheel['version']}.dist-info").is_dir()

    ready.configure("number = 1", "number = 2")
    ready.save()
    assert "was not built from the patchset" in ready.fails("release", folder / wheels[2]["name"])


def test_the_notes_name_what_is_parked(ready):
    ready.add_patch("stuck", engine_with(line_9="ours", line_30="stuck"))
    ready.run("park", "stuck", "--reason", "Waits for <upstream>.")
    ready.save()
    ready.gate()

    record = ready.report("release")

    folder = ready.root / "dist/release/release-1"
    parked, _, changes = (folder / "NOTES.md").read_text().partition("## Changes to vllm")
    assert "| vllm/stuck.patch | Do stuck | Waits for &lt;upstream&gt;. | vllm 1.1.0 |" in parked
    assert "Do ours" in changes
    assert "stuck" not in changes
    assert [patch["name"] for patch in record["parked"]["vllm"]] == ["stuck.patch"]
    assert b"stuck" not in members(*folder.glob("*.whl"))["vllm/engine.py"]


def test_the_plan_has_a_job_for_each_wheel_and_runner(fork):
    def plan():
        done = fork.run("release", "--plan", "--runner", "cpu", "--runner", "gpu")
        return [(job["options"], job["runner"]) for job in json.loads(done.stdout)]

    assert plan() == [("", "cpu"), ("", "gpu")]
    assert "release number 1" in fork.fails("release", "--plan", "--runner=x", "--tag=release-2")
    text = (
        f'format = 1\n[wheels.default]\n{ARM}runner = "grace"\n'
        '[wheels.old]\nfor = "0.9.0"\nonly = ["a", "b"]\nbase-wheel = "my file.whl"\n'
        'runner = "gpu"\n[wheels.slim]\nwithout = ["a"]\ngate = false\n'
    )
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        write(fork.patchset, {"release.toml": saved})
        assert plan() == [
            ("", "cpu"),
            ("", "gpu"),
            ("", "grace"),
            ("--for 0.9.0 --only a,b --base-wheel 'my file.whl'", "gpu"),
        ]


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ("", "`wheels` is missing"),
        (f"{ARM}gate = false", "lists no wheel to be gated"),
        (ARM, "is for aarch64, and names no runner"),
        ('[wheels.a]\narch = "arm64"', "must be x86_64 or aarch64"),
        ('[wheels.a]\ngate = "no"', "must be true or false"),
        ("[wheels.a]\nfor = 0.33", "must be text in quotes"),
        ('[wheels.a]\nbase_wheel = "x"', "did you mean `base-wheel`?"),
        ('[wheels.a]\nonly = ["--quick"]', "does not start with a dash"),
        ("[wheels.a]\nonly = []", 'only = ["none"]'),
    ],
)
def test_a_wrong_list_is_refused(fork, tables, cause):
    list_wheels(fork, tables)
    assert cause in fork.fails("release", "--plan", "--runner", "cpu")
