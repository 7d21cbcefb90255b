import json
from pathlib import Path

import pytest

import miniature
from miniature import ENVS, PYPROJECT, SETUP, WHEEL_NAME, official_wheel
from sandbox import engine_with, members, snapshot, write

pytestmark = pytest.mark.slow

UNSPLICEABLE = [
    {
        "csrc/ops.cu": ("// changed\n", "is an input of a compiled artifact"),
        "cmake/new.cmake": ("new\n", "is an input of a compiled artifact"),
        "CMakeLists.txt": (None, "is an input of a compiled artifact"),
        "rust/src/main.rs": ("new\n", "is an input of a compiled artifact"),
        "tools/generate.py": ("changed\n", "is used by upstream's build scripts"),
        "proto/api.proto": ("changed\n", "may be an input"),
        "MANIFEST.in": ("prune vllm\n", "decides what upstream's build packages"),
        "setup.py": (SETUP + "flags = '-O3'\n", "changes the build itself"),
        "pyproject.toml": (PYPROJECT.replace("setuptools", "other"), "changes build-system"),
    },
    {
        "vllm/_version.py": ("new\n", "is not in the source"),
        "vllm/_C.abi3.so": ("new\n", "is not in the source"),
        "vllm/third_party/fetched/new.py": ("new\n", "is not in the source"),
        "vllm/link.py": (Path("engine.py"), "is a link"),
        "vllm/envs.py": (ENVS.replace("None", "4"), "changes MAX_JOBS"),
        "setup.py": (SETUP.replace("computed", "other"), "computes the extra video"),
        "pyproject.toml": ("[project\n", "is not valid TOML"),
    },
    {"requirements/cuda.txt": ("-r common.txt\nkernel-cubin==2\n", "changes kernel-cubin==2")},
    {"requirements/common.txt": ("not a requirement\n", "has the invalid requirement")},
]


@pytest.mark.parametrize("cases", UNSPLICEABLE, ids=lambda cases: next(iter(cases)))
def test_what_a_splice_cannot_reproduce_is_refused_by_name(fork, cases):
    fork.add_patch("harmless", engine_with(line_1="fine"))
    fork.add_patch("culprit", {path: content for path, (content, _) in cases.items()})
    message = fork.fails("build")
    for path, (_, reason) in cases.items():
        assert f"{path} (in culprit.patch) {reason}" in message
    assert not (fork.root / "dist").exists()


def test_changes_that_no_build_reads_are_accepted(fork):
    envs = ENVS.replace("lambda: 1", "lambda: 2")
    inert = ["tools/lint.py", "docs/page.md", "tests/test_engine.py", "FORK.txt", "notes/a.txt"]
    fork.add_patch("inert", dict.fromkeys(inert, "text\n") | {"vllm/envs.py": envs})
    fork.add_patch("own", {"vllm/third_party/ours/a.py": "a = 1\n"})
    ours = members(fork.build())
    assert ours["vllm/envs.py"] == envs.encode()
    assert "vllm/third_party/ours/a.py" in ours
    assert not ours.keys() & set(inert)


def test_a_wheel_from_other_source_is_refused(fork):
    changes = {"vllm/engine.py": "other\n", "vllm/cli.py": None, "vllm/extra.py": ""}
    fork.publish(WHEEL_NAME, official_wheel(changes, stamp="abcdef123"))
    message = fork.fails("build")
    assert "was not built from the pinned source" in message
    assert f"built from commit abcdef123, and the source is commit {miniature.STAMP}" in message
    assert "vllm/engine.py differs" in message
    assert "vllm/cli.py is not in the wheel" in message
    assert "vllm/extra.py is not in the source" in message


def test_a_releases_own_pair_is_accepted_when_only_its_stamps_differ(fork):
    assert "stamps" not in json.loads(members(fork.build())["dist-info/fork-manifest.json"])
    fork.publish(WHEEL_NAME, official_wheel(stamp="abcdef123"))
    manifest = json.loads(members(fork.build())["dist-info/fork-manifest.json"])
    assert manifest["stamps"] == {"wheel": "abcdef123", "source": miniature.STAMP}


def test_a_git_pin_builds_only_on_the_wheel_of_that_very_commit(fork):
    source = fork.source()
    release = fork.git("rev-parse", "HEAD", cwd=source).strip()
    fork.commit("After the release", {"csrc/ops.cu": "// newer\n"}, cwd=source)
    newer = fork.git("rev-parse", "HEAD", cwd=source).strip()
    fork.publish(WHEEL_NAME, official_wheel(stamp=release[:9]))
    fork.pin_to_git(source, release)
    assert fork.build().exists()
    fork.configure(release, newer)
    assert f"built from commit {release[:9]}" in fork.fails("build")


def test_the_overlay_cannot_shadow_other_files(fork):
    clashes = {"vllm/engine.py": "", "ours/_vendor/gemlite/__init__.py": "", "vllm/cli.py/x": ""}
    write(fork.patchset / "overlay", clashes)
    message = fork.fails("build")
    assert "vllm/engine.py comes from both the official wheel and the overlay" in message
    assert "__init__.py comes from both the overlay and the copy of gemlite" in message
    assert "vllm/cli.py is both a file and a folder" in message


def test_a_patch_that_does_not_apply_is_named_with_its_file_and_hunk(fork):
    before = snapshot(fork.build().parent)
    fork.add_patch("broken", engine_with(line_2="fine", line_30="lost"))
    patch = fork.patchset / "vllm/broken.patch"
    patch.write_text(patch.read_text().replace(" line_29 = 29", " line_29 = 'drifted'"))
    for command in ("build", "edit"):
        assert fork.fails(command).startswith(
            "patchset/vllm/broken.patch does not apply to vllm 1.0.0: "
            "hunk 2 of vllm/engine.py (@@ -27,7 +27,7 @@) does not match the file."
        )
    assert snapshot(fork.root / "dist") == before
    assert not fork.work.exists()


def test_a_patch_to_a_file_that_is_not_there(fork):
    diff = "--- a/vllm/gone.py\n+++ b/vllm/gone.py\n@@ -1 +1 @@\n-a\n+b\n"
    write(fork.patchset, {"vllm/series": "old.patch\n", "vllm/old.patch": diff})
    assert "old.patch does not apply to vllm 1.0.0: vllm/gone.py: does not exist" in fork.fails(
        "build"
    )


@pytest.mark.parametrize("order", [1, -1])
def test_an_archive_goes_with_the_first_wheel_of_a_release_that_was_built_again(fork, order):
    files = miniature.release("1.1.0", {})
    first = WHEEL_NAME.replace("1.0.0", "1.1.0")
    again = first.replace("1.1.0", "1.1.0-1")
    files[again] = official_wheel({"vllm/cli.py": ""}, stamp="abcdef123", version="1.1.0")
    fork.index.files |= dict(sorted(files.items())[::order])
    fork.run("rebase")
    manifest = json.loads(members(fork.build())["dist-info/fork-manifest.json"])
    assert manifest["official_wheel"]["name"] == first

    fork.configure(miniature.sha256(files[first]), miniature.sha256(files[again]))
    assert "Upstream built this wheel again" in fork.fails("build")
