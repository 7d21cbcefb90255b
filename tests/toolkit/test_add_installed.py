"""`add --installed`, on installs as people have them."""

import io
import shutil
import zipfile

import pytest

import miniature
from sandbox import engine_with, snapshot, write

pytestmark = pytest.mark.slow

CHANGE = engine_with(line_2="ours") | {"vllm/sub/new.py": "new = 1\n", "vllm/hidden.py": None}


def install(fork, changes=None, **options):
    site = fork.folder / "venv/lib/python3.12/site-packages"
    zipfile.ZipFile(io.BytesIO(miniature.official_wheel(changes, **options))).extractall(site)
    (fork.folder / "venv/lib64").symlink_to("lib")
    return site


def only_patch(fork):
    (patch,) = fork.report("status")["series"]["vllm"]
    return patch


@pytest.mark.parametrize("given", ["vllm", ".", "../../.."])
def test_a_package_its_site_packages_or_its_environment(fork, given):
    site = install(fork)
    noise = {
        "vllm/__pycache__/engine.cpython-312.pyc": b"\0",
        "vllm/engine.py.bak": miniature.ENGINE,
        "vllm/.cli.py.swp": b"\0",
        "vllm/cli.py": miniature.VLLM["vllm/cli.py"].replace("\n", "\r\n"),
        "vllm/envs.py": 0o755,
        "torch/__init__.py": "",
    }
    write(site, CHANGE | noise)
    before = snapshot(site)

    fork.run("add", "--installed", site / given)

    patch = only_patch(fork)
    assert (patch["subject"], sorted(patch["files"])) == ("Change 3 files in vllm/", sorted(CHANGE))
    assert fork.patched("vllm/engine.py").decode() == CHANGE["vllm/engine.py"]
    assert snapshot(site) == before


@pytest.mark.parametrize("removed", [[], ["vllm-0.9.0+cu129.dist-info"], ["*.dist-info", "*/_v*"]])
def test_another_build_of_another_release(fork, removed):
    older = engine_with(line_9="older") | {"vllm/older.py": "older = 1\n"}
    fork.release("0.9.0", older)
    fork.release("0.8.0", older | {"vllm/oldest.py": "oldest = 1\n"})
    fork.release("1.1.0", {"vllm/newer.py": "newer = 1\n"})
    built = {"vllm/_C.abi3.so": "for cu129", "vllm/_rocm_C.so": "", "vllm/third_party/x/y.py": ""}
    site = install(fork, older | built, version="0.9.0+cu129")
    write(site, engine_with(line_2="ours", line_9="older"))
    for path in [path for pattern in removed for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    exclude = ["--exclude", "vllm/third_party"] if len(removed) == 2 else []

    assert fork.report("add", "--installed", site, *exclude)["from"]["version"] == "0.9.0"

    assert only_patch(fork)["subject"] == "Change vllm/engine.py"
    assert fork.patched("vllm/engine.py").decode() == engine_with(line_2="ours")["vllm/engine.py"]


def test_an_install_of_this_forks_own_wheel_adds_only_the_edits(fork):
    fork.add_patch("first", engine_with(line_2="first") | {"vllm/first.py": "first = 1\n"})
    zipfile.ZipFile(fork.build()).extractall(fork.folder / "site")
    fork.add_patch("later", engine_with(line_2="first", line_30="later"))
    write(fork.folder / "site", {"vllm/cli.py": "by_hand = 1\n"})

    fork.run("add", "--installed", fork.folder / "site")

    patch = fork.report("status")["series"]["vllm"][-1]
    assert (patch["subject"], patch["files"]) == ("Change vllm/cli.py", ["vllm/cli.py"])


def test_refusals_name_their_cause_and_change_nothing(fork):
    site, before = install(fork), snapshot(fork.patchset)
    add = ("add", "--installed", site)
    assert "does not differ from vllm 1.0.0" in fork.fails(*add)
    assert "is not a vllm folder" in fork.fails("add", "--installed", fork.folder / "home")
    assert "use --installed" in fork.fails("add", site / "vllm")
    write(
        fork.folder, {"few/vllm/__init__.py": "", "few/vllm/_version.py": "__version__ = '1.0.0'"}
    )
    assert "Name a whole vllm folder" in fork.fails("add", "--installed", fork.folder / "few")
    write(site, CHANGE | {"vllm/third_party/fetched/kernel.py": "edited = 1\n"})
    assert "--exclude 'vllm/third_party/fetched/kernel.py'" in fork.fails(*add)
    write(site, {"vllm/_version.py": "__version__ = version = '1.0.1.dev5+g123abc'\n"})
    assert "which is not a release" in fork.fails(*add)
    assert snapshot(fork.patchset) == before

    fork.run(*add, "--base", "auto", "--exclude", "kernel.py")
    assert sorted(only_patch(fork)["files"]) == sorted(CHANGE)
