import io
import json
import shutil
import subprocess
import sys
import zipfile

import pytest

import miniature
from sandbox import engine_with, members, snapshot, write


def executables(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {info.filename for info in archive.infolist() if info.external_attr >> 16 & 0o100}


def headers(wheel, name):
    lines = members(wheel)["dist-info/METADATA"].decode().splitlines()
    return [line.removeprefix(f"{name}: ") for line in lines if line.startswith(f"{name}: ")]


@pytest.fixture
def patched(fork):
    fork.add_patch(
        "change", engine_with(line_5="patched") | {"vllm/x_in_source_only.py": "value = 2\n"}
    )
    fork.add_patch(
        "add", {"vllm/new/é, x.py": "new = 1\n", "vllm/cli.py": 0o755, "tests/t.py": "t\n"}
    )
    fork.add_patch("delete", {"vllm/logo.bin": None})
    fork.add_patch("rename", {"vllm/launch.sh": None, "vllm/start.sh": "#!/bin/sh\n"})
    fork.add_patch("mode", {"vllm/start.sh": 0o755})
    fork.add_patch("fix", {"gemlite/__init__.py": "kernel = 'fixed'\n"}, series="gemlite")
    return fork


def test_the_wheel_is_the_official_one_with_the_patchset_applied(patched):
    wheel = patched.build()
    ours = members(wheel)
    official = members(io.BytesIO(miniature.RELEASES[miniature.WHEEL_NAME]))
    version = wheel.name.split("-")[1]

    assert wheel == patched.root / "dist" / miniature.WHEEL_NAME.replace("1.0.0", version)
    assert official.keys() - ours.keys() == {"vllm/logo.bin", "vllm/launch.sh"}
    differing = {name: ours[name].decode() for name in ours if ours[name] != official.get(name)}
    assert {name: text for name, text in differing.items() if "dist-info" not in name} == {
        **engine_with(line_5="patched"),
        "vllm/x_in_source_only.py": "value = 2\n",
        "vllm/new/é, x.py": "new = 1\n",
        "vllm/start.sh": "#!/bin/sh\n",
        "vllm/_version.py": official["vllm/_version.py"].decode().replace("1.0.0", version),
        "ours/__init__.py": "feature = True\n",
        "ours/_vendor/gemlite/__init__.py": "kernel = 'fixed'\n",
        "ours/_vendor/gemlite/vllm_notes.txt": "not in the excluded folder\n",
    }
    assert executables(wheel) == {"vllm/vllm-rs", "vllm/start.sh", "vllm/cli.py"}
    assert not {"dist-info/WHEEL", "dist-info/entry_points.txt"} & differing.keys()
    assert ours["dist-info/top_level.txt"] == b"ours\nvllm\n"
    assert headers(wheel, "Version") == [version]
    assert (wheel.parent / "constraints.txt").read_text() == f"vllm=={version}\n"
    # Unpacking checks every member against RECORD.
    subprocess.run([sys.executable, "-m", "wheel", "unpack", wheel], cwd=patched.folder, check=True)
    assert len(ours["dist-info/RECORD"].splitlines()) == len(ours)


def test_the_wheel_says_what_it_holds(patched):
    wheel = patched.build()
    ours = members(wheel)
    assert headers(wheel, "License-File") == ["LICENSE", "NOTICE", "gemlite/LICENSE"]
    assert ours["dist-info/licenses/gemlite/LICENSE"] == b"The licence of gemlite\n"
    notice = ours["dist-info/licenses/NOTICE"].decode()
    assert "  Do rename\n    vllm/launch.sh\n    vllm/start.sh\n" in notice
    assert "gemlite 0.5 were modified:\n\n  Do fix\n    gemlite/__init__.py\n" in notice

    manifest = json.loads(ours["dist-info/fork-manifest.json"])
    assert manifest["pins"]["vllm"]["commit"] == miniature.COMMIT
    assert manifest["pins"]["gemlite"]["version"] == "0.5"
    assert {
        f"{series}/{patch['name']}": patch["sha256"]
        for series, patches in manifest["series"].items()
        for patch in patches
    } == {
        p: miniature.sha256(c)
        for p, c in snapshot(patched.patchset).items()
        if p.endswith(".patch")
    }


def test_the_same_inputs_give_the_same_bytes_anywhere(patched):
    first = patched.build()
    elsewhere = patched.folder / "another földer"
    shutil.copytree(patched.patchset, elsewhere / "patchset")
    litter = ["overlay/ours/__pycache__/x.pyc", "overlay/.mypy_cache/x", "vllm/change.patch~"]
    write(elsewhere / "patchset", dict.fromkeys(litter, "") | {"overlay/ours/__init__.py": 0o600})
    env = {"TZ": "Pacific/Chatham", "LC_ALL": "C", "XDG_CACHE_HOME": str(patched.folder / "cold")}
    second = patched.build(cwd=elsewhere, env=env, umask=0o077)
    assert (second.name, second.read_bytes()) == (first.name, first.read_bytes())
    with zipfile.ZipFile(second) as archive:
        assert {info.compress_type for info in archive.infolist()} == {zipfile.ZIP_STORED}


def test_one_version_never_names_two_contents(fork):
    """If this fails because the build's output changed, raise `build.version.FORMAT`."""
    diff = "--- a/vllm/cli.py\n+++ b/vllm/cli.py\n@@ -2 +2 @@\n-    print('stock')\n+    pass\n"
    write(fork.patchset, {"vllm/series": "a.patch\n", "vllm/a.patch": diff})
    wheel = fork.build()
    assert (wheel.name.split("-")[1], miniature.sha256(wheel.read_bytes())) == (
        "1.0.0+gemlite.1.gc7a37b1287",
        "974252eb9c26094f42f45159d50ffd02d7bfa958fc9176e4cc8749dd15391efe",
    )


def test_a_new_wheel_supersedes_only_ours(fork):
    old, old_arm = fork.build(), fork.build("--arch", "aarch64")
    assert members(old_arm)["vllm/_C.abi3.so"] == b"compiled for aarch64"
    assert old_arm.name == old.name.replace("x86_64", "aarch64")
    assert old.exists()
    others = {miniature.WHEEL_NAME: "", old.name.replace("gemlite", "other"): "", "notes.txt": ""}
    write(old.parent, others)

    write(fork.patchset, {"overlay/ours/.hidden": "dotfiles count"})
    new = fork.build()
    assert new != old
    assert "ours/.hidden" in members(new)
    assert snapshot(new.parent).keys() == {*others, new.name, "constraints.txt"}
    assert new.name.split("-")[1] in (new.parent / "constraints.txt").read_text()


def test_out_is_relative_to_the_current_folder(fork):
    printed = fork.run("-C", "fork/patchset", "build", "--out", "wheels", cwd=fork.folder).stdout
    assert printed == f"{next((fork.folder / 'wheels').glob('*.whl'))}\n"


def test_requirements_extras_and_entry_points_are_carried(fork):
    pyproject = miniature.PYPROJECT.replace('resolver = "vllm.cli:main"', 'Ours = "ours:register"')
    setup = miniature.SETUP.replace(
        '"av", "scipy"]', '"av>=2"],\n "Low_Bit": ["a; os_name == \'nt\' or os_name == \'posix\'"]'
    )
    files = {
        "requirements/common.txt": "requests >= 3.0  # raised\n-r more.txt\n",
        "requirements/more.txt": "hqq[all]; python_version > '3.11'\n",
        "requirements/rocm.txt": "not-for-cuda\n",
        "pyproject.toml": pyproject.replace("88", "100"),
        "setup.py": f"# A comment\n{setup}",
        "README.md": "About the fork\n",
        "LICENSE": "Another licence\n",
    }
    fork.add_patch("metadata", files)
    wheel = fork.build()
    ours = members(wheel)
    assert headers(wheel, "Requires-Dist") == [
        "torch==2.14.0",
        "requests>=3.0",
        'hqq[all]; python_version > "3.11"',
        'av>=2; extra == "audio"',
        'a; (os_name == "nt" or os_name == "posix") and extra == "low-bit"',
    ]
    assert headers(wheel, "Provides-Extra") == ["video", "audio", "low-bit"]
    assert ours["dist-info/entry_points.txt"] == (
        b"[console_scripts]\nvllm = vllm.cli:main\n\n[vllm.general_plugins]\nOurs = ours:register\n"
    )
    assert ours["dist-info/METADATA"].endswith(b"\n\nAbout the fork\n")
    assert ours["dist-info/licenses/LICENSE"] == b"Another licence\n"


def test_each_patch_applies_to_what_the_one_before_it_left(fork):
    """The build gives git the whole series at once."""
    fork.add_patch("add", {"vllm/a.py": miniature.ENGINE, "vllm/cli.py": None})
    fork.add_patch("rename", {"vllm/a.py": None, "vllm/b.py": miniature.ENGINE + "b = 1\n"})
    fork.add_patch("again", {"vllm/a.py": "a = 2\n", "vllm/cli.py": "main = print\n"})
    fork.add_patch("change", {"vllm/b.py": miniature.ENGINE + "b = 2\n"})
    files = members(fork.build())
    assert [files[f"vllm/{name}.py"].splitlines()[-1] for name in ("a", "b", "cli")] == [
        b"a = 2",
        b"b = 2",
        b"main = print",
    ]
