"""The wheel works where it says it does, and building it loses and leaks nothing."""

import fcntl
import os
import sys

import pytest

import miniature
from sandbox import engine_with, members, snapshot, write
from vllm_fork import process
from vllm_fork.package_index import index_settings
from vllm_fork.package_index.concealment import conceal

CUDA = miniature.VLLM["requirements/cuda.txt"]


@pytest.mark.slow
def test_a_torch_that_the_binaries_cannot_load_on_is_refused(fork):
    fork.add_patch("local", {"requirements/cuda.txt": CUDA.replace("2.14.0", "2.14.0+cu129")})
    assert "torch" not in fork.run("build").stderr
    fork.add_patch("loose", {"requirements/cuda.txt": CUDA.replace("==2.14.0", ">=2.9")})
    assert "allows torch>=2.9, but the binaries need torch 2.14.0" in fork.run("build").stderr
    fork.add_patch("older", {"requirements/common.txt": "numpy\nrequests>=2.0\nTorch<2.10\n"})
    assert "(in older.patch) requires Torch<2.10, but the binaries" in fork.fails("build")


@pytest.mark.slow
def test_an_import_that_nothing_requires_is_named(fork):
    fork.release("1.1.0", {"vllm/images.py": "import PIL.Image\n"})
    fork.run("rebase")
    fine = "import os, numpy, ours, triton\nfrom PIL import Image\nfrom . import cli\n"
    optional = '"""\nimport prose\n"""\ntry:\n    import optional\nexcept ImportError:\n    pass\n'
    fork.add_patch("new", {"vllm/new.py": f"{fine}import json, hqq.core\n{optional}"})
    write(fork.patchset, {"overlay/ours/a.py": "from kernels import gemm\n"})
    expected = "imports:\n  vllm/new.py, line 4: hqq\n  ours/a.py, line 1: kernels\nAdd"
    assert expected in fork.run("build").stderr


@pytest.mark.slow
def test_generated_modules_data_files_and_launchers_need_no_source_build(fork):
    setup = 'package_data = {"vllm": ["*.txt"]}\n' + miniature.SETUP
    source = {"setup.py": setup, "vllm/api.proto": "a\n", "deploy/a": "a\n", "vllm/b.md": "b\n"}
    fork.release("1.1.0", source)
    packaged = {"vllm/api.proto": "a\n", "vllm/api_pb2.py": "", "vllm/api_pb2_grpc.py": ""}
    name = miniature.WHEEL_NAME.replace("1.0.0", "1.1.0")
    fork.index.files[name] = miniature.official_wheel(packaged, version="1.1.0")
    fork.run("rebase")
    fork.commit("1.1.0", source, cwd=fork.source())
    listed = {"setup.py": setup.replace('"*.txt"', '"*.txt", "*.json"'), "vllm/a.json": "{}\n"}
    fork.add_patch("data", listed | {"deploy/run-ours": "vllm serve\n"})
    assert members(fork.build())["vllm/a.json"] == b"{}\n"

    more = {"setup.py": setup.replace('"*.txt"', '"*.txt", "*.md"'), "vllm/api.proto": "b\n"}
    fork.add_patch("more", more)
    message = fork.fails("build")
    assert "packages vllm/b.md, which the official wheel leaves out" in message
    assert "vllm/api.proto (in more.patch) is the source of modules" in message


@pytest.mark.slow
def test_a_folder_that_the_user_names_loses_nothing(fork):
    folder = fork.folder / "wheelhouse"
    fork.build("--out", folder)
    write(folder, {"constraints.txt": "numpy<3\n"})
    before = snapshot(folder)
    fork.configure("number = 1", "number = 2")
    wheel = fork.build("--out", folder)
    assert snapshot(folder) == before | {wheel.name: wheel.read_bytes()}


@pytest.mark.slow
def test_the_lock_on_a_fork_needs_no_shared_cache(fork):
    descriptor = os.open(fork.patchset, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with fork.start("status", env={"XDG_CACHE_HOME": str(fork.folder / "another")}) as second:
        first_line = second.stderr.readline()
        os.close(descriptor)
        second.communicate()
    assert first_line.startswith("Waiting for another vllm-fork")
    assert second.returncode == 0


@pytest.mark.slow
def test_the_half_of_a_split_patch_keeps_its_feature(fork):
    fork.add_patch("extra", engine_with(line_2="extra") | {"vllm/b.py": "b = 2\n"})
    fork.configure("[release]", '[features.extra]\npatches = ["extra.patch"]\n\n[release]')
    fork.run("edit")
    fork.git("rm", "-q", "--cached", "vllm/b.py")
    fork.git("commit", "-q", "--amend", "--no-edit")
    fork.commit("Other half", {})
    fork.commit("Unrelated", {"vllm/c.py": "c = 3\n"})
    fork.run("export")
    assert '["extra.patch", "other-half.patch"]' in (fork.patchset / "fork.toml").read_text()


@pytest.mark.slow
def test_git_pulls_a_new_pin_even_if_it_recurses_into_submodules(fork):
    other = fork.folder / "other"
    fork.git("config", "--global", "submodule.recurse", "true", cwd=fork.folder)
    fork.run("sync")
    fork.commit("Fork", {}, cwd=fork.root)
    fork.git("clone", "-q", fork.root, other, cwd=fork.folder)
    fork.run("sync", cwd=other)
    fork.release("1.1.0", engine_with(line_5="newer"))
    fork.run("rebase")
    fork.commit("Rebase", {}, cwd=fork.root)
    offline = {"GIT_ALLOW_PROTOCOL": "file"}
    fork.git("pull", cwd=other, env=offline)
    fork.git("checkout", "-q", "HEAD~1", cwd=other, env=offline)
    assert 'version = "1.0.0"' in (other / "patchset/fork.toml").read_text()


@pytest.mark.parametrize(
    "word",
    [
        "https://me:pw@packages.example.com/S3CRETTOKEN/simple/torch/",
        "https://cdn.example.net/S3CRETTOKEN/torch.whl",
        "https://packages.example.com/files/torch.whl",
        "/S3CRETTOKEN/simple/torch/",
        "packages.example.com",
    ],
)
def test_no_part_of_an_indexs_address_is_left_in_a_message(monkeypatch, word):
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://packages.example.com/S3CRETTOKEN/simple/")
    message = conceal(f"No simple vllm at `{word}`, or {word}.", index_settings.load())
    assert message == "No simple vllm at `<main index>`, or <main index>."


def test_a_fed_commands_last_words_need_no_room_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "unusable"))
    command = [sys.executable, "-c", "raise SystemExit('.' * 2**17 + 'No space left')"]
    with (
        pytest.raises(process.CommandFailed, match="No space left"),
        process.feed(command, env={}, cwd=tmp_path) as stdin,
    ):
        stdin.write(bytes(2**20))
