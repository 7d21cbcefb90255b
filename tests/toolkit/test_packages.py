"""Series on the packages that vLLM requires: from `add` to a release."""

import json
import shutil
from pathlib import Path

import packaging
import pytest

from dependencies_fork import REQUIRED, DependenciesFork, diff, model_with, wheel
from installs import Venv, build_delta
from sandbox import ADD_SCRIPT, engine_with, members, snapshot, write

pytestmark = pytest.mark.slow

BOTH = engine_with(line_9="ours") | model_with(size_5="ours")
SHOW = "from vllm import engine; from transformers import model; print(engine.line_9, model.size_5)"
SHOW_JIT = "from flashinfer.jit import env\n"
SHOW_JIT += "print(env.has_prebuilt, env.bundled.exists(), env.workspace)"
NAMES = ("flashinfer-python", "transformers", "xgrammar")
NEWER = REQUIRED.replace(">=5.0", ">=5.1")


@pytest.fixture
def fork3(gated):
    return DependenciesFork(gated)


def install(folder, wheels, installer="uv"):
    venv = Venv(folder, installer)
    venv.pip("install", "--no-index", "--no-compile", *wheels)
    shutil.copytree(Path(packaging.__file__).parent, venv.site / "packaging")
    venv.env["PYTHONDONTWRITEBYTECODE"] = "1"
    return venv


def test_one_diff_goes_to_each_series_and_the_delta_gives_what_the_wheels_do(fork3, tmp_path):
    before = snapshot(fork3.patchset)
    report = json.loads(fork3.add("both", BOTH, "--check", "--json").stdout)
    assert [part["series"] for part in (report, *report["others"])] == ["vllm", "transformers"]
    assert snapshot(fork3.patchset) == before
    fork3.add("both", BOTH)
    assert fork3.patch_names() == {"vllm": ["both.patch"], "transformers": ["both.patch"]}
    assert fork3.versions()["transformers"] == "5.0"

    vllm, transformers, delta = build_delta(fork3)
    version = transformers.name.split("-")[1]
    assert version.startswith("5.0+gemlite.g")
    assert (
        f"Requires-Dist: transformers=={version}\n" in members(vllm)["dist-info/METADATA"].decode()
    )
    links = ("--find-links", vllm.parent, "--find-links", fork3.folder / "wheels")
    from_wheels = install(tmp_path / "wheels-venv", [*links, vllm, *NAMES])
    venv = install(tmp_path / "venv", fork3.stock_wheels())
    stock = venv.state()
    venv.run(delta)
    assert venv.installed() == from_wheels.installed()
    assert venv.run("-Bc", SHOW) == "ours ours\n"
    venv.pip("check")
    venv.run(delta, "--undo")
    assert venv.state() == stock

    fork3.run("drop", "--series", "transformers", "both")
    assert b"transformers>=5.0" in members(fork3.build())["dist-info/METADATA"]
    assert not transformers.exists()


def test_the_delta_takes_another_build_of_a_package(fork3, tmp_path):
    fork3.add("fast", {"xgrammar/__init__.py": "fast = True\n"})
    *_, delta = build_delta(fork3)
    venv = install(tmp_path / "venv", fork3.stock_wheels())
    name, content = wheel("xgrammar", "1+cu129", {"xgrammar/bindings.so": "for CUDA 12.9"})
    write(tmp_path, {name: content})
    venv.install(tmp_path / name).run(delta)
    assert venv.run("-Bc", "import xgrammar; print(xgrammar.fast)") == "True\n"
    assert (venv.site / "xgrammar/bindings.so").read_text() == "for CUDA 12.9"
    venv.pip("check")
    assert "already" in venv.run(delta)


@pytest.mark.parametrize("prefix", ["", "src/", "usr/lib/python3.12/dist-packages/"])
def test_a_path_names_its_package_even_where_vllm_has_such_a_file(fork3, prefix):
    fork3.add("theirs", {"transformers/engine.py": "also = 1\n"}, prefix=prefix)
    fork3.add("new", {"transformers/new.py": "new = 1\n"}, prefix=prefix)
    assert fork3.patch_names() == {"transformers": ["theirs.patch", "new.patch"]}
    assert fork3.patched("transformers/new.py", "transformers") == b"new = 1\n"


def test_a_package_is_started_by_name_and_edited_as_any_series(fork3):
    before = snapshot(fork3.patchset)
    assert "Did you mean flashinfer-python?" in fork3.fails("add", "--package", "flashinfer")
    assert "does not require scipy" in fork3.fails("add", "--package", "scipy")
    fork3.add(
        "half", BOTH | {"transformers/model.py": "size_1 = 1\n"}, "--exclude", "*.py", status=2
    )
    assert snapshot(fork3.patchset) == before

    fork3.run("add", "--package", "FlashInfer_Python")
    assert fork3.build().name.startswith("vllm-")
    work = Path(fork3.run("edit", "flashinfer-python").stdout.strip())
    fork3.commit("Retry", {"flashinfer/artifacts.py": "retries = 3\n"}, cwd=work)
    fork3.run("export")
    _, built = fork3.run("build").stdout.split()
    assert members(built)["flashinfer/artifacts.py"] == b"retries = 3\n"
    assert "retries = 3" in fork3.run("show", "--series", "flashinfer-python", "retry").stdout


def test_a_patch_that_fits_one_series_only_changes_neither(fork3):
    write(fork3.folder, {"bad.patch": diff(BOTH).replace(" size_4 = 4", " size_4 = 0")})
    before = snapshot(fork3.patchset)
    refusal = fork3.fails("add", fork3.folder / "bad.patch")
    assert "does not apply to transformers 5.0" in refusal
    assert "--package transformers --base VERSION" in refusal
    assert snapshot(fork3.patchset) == before


def test_prebuilt_kernels_never_hide_a_patch(fork3, tmp_path):
    def settings():
        vllm, flashinfer = map(Path, fork3.run("build").stdout.split())
        venv = Venv(tmp_path / vllm.stem).install(flashinfer)
        write(venv.site, {"flashinfer_jit_cache/__init__.py": "", "flashinfer/data/aot/a.so": ""})
        return venv.run("-c", SHOW_JIT).split(), flashinfer.name.split("-")[1]

    fork3.add("python", {"flashinfer/artifacts.py": "retries = 3\n"})
    assert settings()[0] == ["True", "True", "cache/0.6/90a"]
    kernel = diff({"flashinfer/data/csrc/norm.cu": "// ours\n"}).replace("flashinfer/data/", "")
    write(fork3.folder, {"kernel.patch": kernel})
    fork3.run("add", "--package", "flashinfer-python", fork3.folder / "kernel.patch")
    shown, version = settings()
    assert shown == ["False", "False", f"cache/{version}/90a"]

    fork3.add("header", {"xgrammar/include/grammar.h": "// ours\n"})
    assert "grammar.h (in header.patch) may be an input" in fork3.fails("build")


def test_a_rebase_moves_every_series_or_none(fork3):
    fork3.add("both", BOTH)
    fork3.offer("transformers", "5.1", model_with(size_5="theirs", size_20="new"))
    fork3.require("1.2.0", REQUIRED)
    assert "others" not in fork3.report("rebase", "--check")
    fork3.require("1.3.0", NEWER, engine_with(line_9="theirs"))
    (other,) = fork3.report("rebase", "--check", "--to", "1.3.0", status=1)["others"]
    assert (other["to"]["version"], other["patches"][0]["outcome"]) == ("5.1", "conflict")

    before = snapshot(fork3.patchset)

    def stop_at_the_package():
        if "work/vllm" in fork3.run("rebase", "--to", "1.3.0", status=1).stderr:
            write(fork3.work, engine_with(line_9="ours"))
            fork3.git("add", "--all")
            assert "work/transformers" in fork3.run("rebase", "--continue", status=1).stderr
        assert fork3.report("status")["rebase"]["series"] == "transformers"
        assert snapshot(fork3.patchset) == before

    stop_at_the_package()
    fork3.run("rebase", "--abort")
    assert snapshot(fork3.patchset) == before
    stop_at_the_package()
    work = fork3.root / "work" / "transformers"
    write(work, model_with(size_5="merged", size_20="new"))
    fork3.git("add", "--all", cwd=work)
    fork3.run("rebase", "--continue")
    assert fork3.versions() == {"vllm": "1.3.0", "gemlite": "0.5", "transformers": "5.1"}
    vllm, transformers = fork3.run("build").stdout.split()
    assert b"line_9 = 'ours'" in members(vllm)["vllm/engine.py"]
    expected = model_with(size_5="merged", size_20="new")["transformers/model.py"]
    assert members(transformers)["transformers/model.py"].decode() == expected


def test_a_package_gets_the_same_checks_and_follows_a_variant(fork3):
    uses = model_with()["transformers/model.py"] + "from transformers.engine import also\n"
    fork3.add("uses", {"transformers/model.py": uses})
    fork3.offer("transformers", "5.1", {"transformers/engine.py": ""})
    fork3.require("1.2.0", NEWER)
    (other,) = fork3.report("rebase", "--check", status=1)["others"]
    assert other["patches"][0]["problems"][0]["kind"] == "import"

    fork3.offer("transformers", "5.2", model_with(size_2="new"))
    _, built = fork3.run("build", "--for", "1.2.0").stdout.split()
    assert Path(built).name.startswith("transformers-5.2+")
    assert fork3.versions()["transformers"] == "5.0"

    fork3.require("1.3.0", "xgrammar==1\n")
    assert "does not require transformers" in fork3.run("rebase", "--to", "1.3.0").stderr
    assert "does not require transformers" in fork3.fails("build")


def test_a_stop_in_a_new_series_starts_it_only_when_it_lands(fork3):
    fork3.offer("transformers", "5.1", model_with(size_5="theirs"))
    before = snapshot(fork3.patchset)
    for ending in "--abort", "--continue":
        fork3.add("old", model_with(size_5="ours"), "--base", "5.0", status=1)
        assert "stopped at old.patch" in fork3.run("status").stdout
        assert snapshot(fork3.patchset) == before
        work = fork3.root / "work" / "transformers"
        write(work, model_with(size_5="merged"))
        fork3.git("add", "--all", cwd=work)
        fork3.run("rebase", ending)
    assert fork3.versions()["transformers"] == "5.1"
    assert b"merged" in fork3.patched("transformers/model.py", "transformers")


SCRIPT = """\
#!/bin/sh
set -e
sed -i "s/^line_9 = 9/line_9 = 'ours'/" /usr/local/lib/python3.12/dist-packages/vllm/engine.py
patch -p1 -d /usr/local/lib/python3.12/dist-packages < "$(dirname "$0")/model.patch"
folder=$(python -c 'import flashinfer; print(flashinfer.__path__[0])')
echo 'retries = 3' > "$folder/artifacts.py"
cp "$folder/data/csrc/norm.cu" "$folder/data/csrc/norm.cu.i4orig"
"""


def test_a_scripts_edits_go_to_each_series(fork3):
    write(fork3.folder, {"mod/fix.sh": SCRIPT, "mod/model.patch": diff(model_with(size_5="ours"))})
    fork3.add("earlier", model_with(size_20="earlier"))
    said = fork3.run(*ADD_SCRIPT, fork3.folder / "mod/fix.sh").stderr
    assert "left out:\n  flashinfer/data/csrc/norm.cu.i4orig" in said
    assert fork3.patch_names() == {
        "vllm": ["fix.patch"],
        "transformers": ["earlier.patch", "fix.patch"],
        "flashinfer-python": ["fix.patch"],
    }
    expected = model_with(size_5="ours", size_20="earlier")["transformers/model.py"]
    assert fork3.patched("transformers/model.py", "transformers").decode() == expected

    write(fork3.folder, {"compiled.sh": "echo 'fast = True' > xgramma[r]/__init__.py\n"})
    fork3.run(*ADD_SCRIPT, fork3.folder / "compiled.sh", "--with", "xgrammar")
    assert fork3.patched("xgrammar/__init__.py", "xgrammar") == b"fast = True\n"


def test_an_installs_edits_go_to_each_series_or_are_named(fork3, tmp_path):
    stranger = fork3.offer("stranger", "1", {"stranger/__init__.py": "x = 1\n"})
    venv = install(tmp_path / "venv", ["--link-mode=copy", *fork3.stock_wheels(), stranger])
    assert "does not differ" in fork3.fails("add", "--installed", venv.folder)
    fork3.offer("transformers", "5.1")
    edits = {"flashinfer/ours.py": "new = 1\n", "flashinfer/artifacts.py": None}
    write(venv.site, BOTH | edits | {"stranger/__init__.py": "x = 2\n"})
    write(venv.site, {"xgrammar/bindings.so": "rebuilt"})
    warning = fork3.run("add", "--installed", venv.folder).stderr
    assert "vLLM does not require stranger:\n  stranger/__init__.py" in warning
    assert "they are compiled:\n  xgrammar/bindings.so" in warning
    assert fork3.versions()["transformers"] == "5.0"
    _, flashinfer, transformers = map(members, fork3.run("build").stdout.split())
    assert b"'ours'" in transformers["transformers/model.py"]
    assert edits.keys() & flashinfer.keys() == {"flashinfer/ours.py"}


def test_run_the_gate_and_a_release_carry_the_package(fork3, tmp_path):
    test = "from transformers import model\ndef test_size():\n    assert model.size_1 == 1\n"
    fork3.require("1.2.0", REQUIRED, {"tests/test_model.py": test})
    fork3.run("rebase")
    fork3.settings(standing=["tests/test_model.py"])
    fork3.add("both", BOTH)
    assert fork3.run("run", "--", "python", "-c", SHOW).stdout == "ours ours\n"
    assert fork3.run("run", "--stock", "--", "python", "-c", SHOW).stdout == "9 5\n"
    fork3.add("breaks", model_with(size_1=0))
    show = "from transformers import model; print(model.size_1)"
    assert fork3.run("run", "--", "python", "-c", show).stdout == "0\n"
    assert fork3.gate(status=1)["standings"] == {"test_size": "regressed"}

    fork3.run("drop", "--series", "transformers", "breaks")
    fork3.save()
    fork3.gate()
    folder = Path(fork3.run("release").stdout.strip())
    (record,) = json.loads((folder / "release.json").read_text())["wheels"]
    (package,) = record["packages"]
    assert package["name"] in (folder / "SHA256SUMS").read_text()
    assert package["name"] in (folder.parent / "simple/transformers/index.html").read_text()
    venv = install(tmp_path / "venv", [*folder.glob("*.whl"), "-f", fork3.folder / "wheels"])
    assert venv.run("-c", SHOW) == "ours ours\n"

    (built,) = fork3.root.glob("dist/transformers-*.whl")
    shutil.copy(fork3.folder / "wheels/transformers-5.0-py3-none-any.whl", built)
    (vllm,) = fork3.root.glob("dist/vllm-*.whl")
    assert "is missing or has changed" in fork3.fails("gate", vllm)
