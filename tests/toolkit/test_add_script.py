"""`add --script`, with scripts that find and edit vLLM as people's do."""

import codecs
import sys
import zipfile

import pytest

import miniature
from sandbox import ADD_SCRIPT, engine_with, members, snapshot, write
from vllm_fork.intake import scratch_install
from vllm_fork.intake.script_file import ScriptFile

pytestmark = pytest.mark.slow

EDIT = """
file = Path(folder, "engine.py")
file.write_text(file.read_text().replace("line_2 = 2\\n", "line_2 = 'ours'\\n"))
"""
SED = """\nsed -i "s/^line_2 = 2$/line_2 = 'ours'/" "$folder/engine.py"\n"""
HEAD = "import importlib.util, os, site, sys, sysconfig\nfrom pathlib import Path\n"
IMPORT = "import vllm; print(vllm.__path__[0])"
PURELIB = 'import sysconfig; print(sysconfig.get_path("purelib"))'
PYTHON_FINDERS = [
    "import vllm\nassert vllm.__version__ == '1.0.0'\nfolder = os.path.dirname(vllm.__file__)",
    "import vllm.needs_torch as module\nfolder = Path(module.__file__).parent",
    "from vllm import needs_torch\nfolder = Path(needs_torch.__file__).parent",
    "folder = importlib.util.find_spec('vllm').submodule_search_locations[0]",
    "folder = Path(importlib.util.find_spec('vllm.engine').origin).parent",
    "folder = next(Path(p, 'vllm') for p in sys.path if Path(p, 'vllm').is_dir())",
    "folder = Path(site.getsitepackages()[0], 'vllm')",
    "folder = Path(sysconfig.get_paths()['purelib'], 'vllm')",
    "from importlib.metadata import distribution\n"
    "folder = distribution('vllm').locate_file('vllm')",
    "folder = next(Path(sys.prefix).glob('lib/python*/site-packages/vllm'))",
]


def script(fork, text, name="fix.py"):
    write(fork.folder, {f"scripts/{name}": text})
    return *ADD_SCRIPT, fork.folder / "scripts" / name


@pytest.fixture
def real_install(fork):
    """The user's own vLLM, which is on every path that there is, and must stay as it is."""
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    prefix = fork.folder / "home/.local"
    site = prefix / "lib" / version / "site-packages"
    write(site, {path: text for path, text in miniature.VLLM.items() if path.startswith("vllm/")})
    fork.env |= {"PYTHONPATH": str(site), "VIRTUAL_ENV": str(prefix), "VLLM_SITE": str(site)}
    fork.install_program("pip", f"#!/bin/sh\necho 'Location: {site}'\n")
    before = snapshot(prefix)
    yield site
    assert snapshot(prefix) == before


@pytest.fixture
def needing_torch(fork):
    init = miniature.VLLM["vllm/__init__.py"] + "import vllm.needs_torch\nimport absent_torch\n"
    module = "early = 1\nimport absent_torch\nlate = absent_torch.value\n"
    fork.add_patch("torch", {"vllm/__init__.py": init, "vllm/needs_torch.py": module})


def forbid_namespaces(fork):
    fork.install_program("unshare", "#!/bin/sh\necho 'Operation not permitted' >&2; exit 1\n")


def test_each_way_of_finding_vllm_finds_the_scratch_install(fork, real_install, needing_torch):
    forbid_namespaces(fork)
    fork.install_program("sudo", "#!/bin/sh\nexit 1\n")
    helper = "print('/usr/local/lib/python3.12/dist-packages/vllm')\n"
    write(fork.folder, {"scripts/helper.py": helper})
    shell_finders = [
        f"folder=$(python3 -c '{IMPORT}')",
        f"cd {real_install.parent}/site-pack*; folder=$(python -c '{IMPORT}')",
        f"folder=$({sys.executable} -c '{IMPORT}')",
        f"folder=$({sys.executable} -c 'import site; print(site.getsitepackages()[0])')/vllm",
        f"folder=$({sys.executable} -c '{PURELIB}')/vllm",
        'folder=$(echo "$VIRTUAL_ENV"/lib/python*/site-packages/vllm)',
        "folder=${UNSET:-/usr/local/lib/python3.12/dist-packages}/vllm",
        f"folder={real_install}/vllm",
        "folder=~/.local/lib/python3.12/site-packages/vllm",
        "folder=$VLLM_SITE/vllm",
        "folder=vllm",
        f"folder=$(sudo -E python3 -c '{IMPORT}')",
        'folder=$(python "${0%/*}/helper.py"); cp "${0%/*}/helper.py" $folder',
        *(f"folder=${number}" for number in (1, 2)),
        "folder=$3/vllm",
        *(f'folder=$(python "$(dirname "$0")/../{n}.py")' for n in range(len(PYTHON_FINDERS))),
    ]
    if scratch_install.bundled_pip():
        shell_finders.append("folder=$(pip show vllm | awk '/^Location/ {print $2}')/vllm")
    for number, finder in enumerate(PYTHON_FINDERS):
        write(fork.folder, {f"{number}.py": f"{HEAD}{finder}\nprint(folder)\n"})
    marks = [f"found_{number} = 1\n" for number in range(len(shell_finders))]
    steps = [
        f'({finder}; echo {mark.strip()} >> "$folder/engine.py")\n'
        for finder, mark in zip(shell_finders, marks, strict=True)
    ]
    command = script(fork, "#!/usr/bin/env bash\nset -e\n" + "".join(steps), "fix.sh")

    fork.run(*command, "--", "{vllm}", real_install / "vllm", "{site-packages}")

    assert fork.patched("vllm/engine.py").decode() == miniature.ENGINE + "".join(marks)
    assert (fork.work / "vllm/helper.py").read_text() == helper


def test_only_whole_paths_are_redirected(tmp_path):
    scratch, site = scratch_install.ScratchInstall(tmp_path), "/app/lib/python3.12/site-packages"
    for start in "", "cd ", 'SP="', "${SP:-", "Path(r'", '[x, "', "PYTHONPATH=.:":
        assert scratch.redirect(f"{start}{site}/vllm") == f"{start}{scratch.site_packages}/vllm"
    for start in "$ROOT", '"$ROOT"', '"${ROOT}"', "$(pwd)", 'f"{root}', 'root + "', "..", "--- a":
        assert scratch.redirect(start + site) == start + site


@pytest.mark.parametrize("name", ["fix.py", "FIX.PY", "fix", "fix.py.txt"])
@pytest.mark.parametrize(("end", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-16")])
def test_a_python_script_however_it_was_saved(tmp_path, name, end, encoding):
    text = "# Make the café faster.\n#\n# It was slow.\nimport vllm\n"
    write(tmp_path, {name: text.replace("\n", end).encode(encoding)})
    file = ScriptFile(tmp_path / name)
    assert (file.interpreter, file.text) == ([], text)
    assert file.description.message.startswith("Make the café faster\n\nIt was slow.\n")


def test_it_sees_the_series_and_ends_in_the_wheel(fork, real_install):
    fork.add_patch("first", engine_with(line_3="first"))
    check = "import ours, ours._vendor.gemlite, vllm.engine\nassert vllm.engine.line_3 == 'first'\n"
    text = f'"""Make line two ours. It is faster."""\n{HEAD}{check}{PYTHON_FINDERS[0]}{EDIT}'
    assert fork.outcomes(*script(fork, text, "0001_line_two.py")) == {"0001-line-two": "clean"}
    assert fork.report("status")["series"]["vllm"][1]["subject"] == "Make line two ours"
    assert "It is faster." in (fork.patchset / "vllm/0001-line-two.patch").read_text()
    expected = engine_with(line_2="ours", line_3="first")["vllm/engine.py"]
    assert members(fork.build())["vllm/engine.py"].decode() == expected


def test_a_script_for_another_release_is_merged(fork):
    fork.release("0.9.0", engine_with(line_9="older"))
    text = f"{HEAD}import vllm\nassert vllm.__version__ == '0.9.0'\nfolder = 'vllm'{EDIT}"
    assert (
        "AssertionError"
        in fork.server.run(list(map(str, script(fork, text))), fork.root, fork.env).stderr
    )
    fork.run(*script(fork, text), "--base", "0.9.0", "-m", "Ours\n\nUpstream-Status: Pending")
    assert fork.patched("vllm/engine.py").decode() == engine_with(line_2="ours")["vllm/engine.py"]
    (patch,) = fork.report("status")["series"]["vllm"]
    assert (patch["name"], patch["upstream_status"]) == ("ours.patch", "Pending")


def test_what_scripts_leave_behind_stays_out(fork):
    text = f"""#!/bin/sh
# Tune the engine for us.
folder=vllm
for ending in .bak .orig .backup .bak.20260101 _old '~'; do
    cp vllm/engine.py vllm/engine.py$ending
done
touch vllm/.patched vllm/_C.abi3.so vllm/x_in_source_only.py
PYTHONDONTWRITEBYTECODE= python -m compileall -q vllm{SED}
sed -i 's/$/\\r/' vllm/engine.py
printf 'one\\ntwo\\nthree\\n' > vllm/crlf.txt
cp "$(dirname "$0")/new.py" vllm/
cp "$1" vllm/given.py
cp "$1" helper.py
rm vllm/hidden.py
chmod +x vllm/cli.py
"""
    write(fork.folder, {"scripts/new.py": "new = 1\n", "fork/given.py": "given = 1\n"})
    saved_on_windows = codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()

    done = fork.run(*script(fork, saved_on_windows, "run.sh"), "--", "given.py")

    (patch,) = fork.report("status")["series"]["vllm"]
    assert (patch["name"], patch["subject"]) == ("scripts-run.patch", "Tune the engine for us")
    names = ["cli.py", "crlf.txt", "engine.py", "given.py", "hidden.py", "new.py"]
    assert sorted(patch["files"]) == [f"vllm/{name}" for name in names]
    assert (patch["added"], patch["removed"]) == (4, 2)
    assert fork.patched("vllm/crlf.txt") == b"one\r\ntwo\r\nthree\r\n"
    assert "patchset/overlay/:\n  helper.py\n" in done.stderr


def test_a_script_gets_the_packages_that_it_asks_for(fork, needing_torch):
    wheel = fork.folder / "absent_torch-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        info = "absent_torch-1.dist-info"
        archive.writestr("absent_torch.py", "value = 'ours'\n")
        archive.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: absent_torch\nVersion: 1"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    fork.index.files[wheel.name] = wheel.read_bytes()
    text = (
        f"{HEAD}sys.tracebacklimit = 0\nfrom vllm.needs_torch import early, late\n"
        "Path('vllm/new.py').write_text(f'new = {late!r}\\n')\n"
    )
    assert "It needs absent_torch. Name its package with --with" in fork.fails(*script(fork, text))
    fork.run(*script(fork, text), "--with", wheel)
    assert fork.patched("vllm/new.py") == b"new = 'ours'\n"


def test_refusals_show_the_output_and_change_nothing(fork):
    before = snapshot(fork.root)
    fetched = "echo x >> vllm/third_party/fetched/kernel.py"
    for text, cause in {
        f"folder=vllm{SED}echo 'no anchor' >&2; exit 3": "fix.sh failed. Its output:\n  no anchor",
        "echo skipped; touch vllm/cli.py": "changed nothing in vLLM. Its output:\n  skipped",
        "cp vllm/cli.py vllm/cli.py.bak": "changed nothing in vLLM. It printed nothing",
        "echo x >> vllm/_C.abi3.so": "--exclude 'vllm/_C.abi3.so'",
        "echo x > vllm/ours.so": "--exclude 'vllm/ours.so'",
        fetched: "--exclude 'vllm/third_party/fetched/kernel.py'",
        "echo 'x = (' >> vllm/cli.py": "does not compile",
        "echo \"x = '$PWD'\" >> vllm/cli.py": "wrote the path of its site-packages",
    }.items():
        assert cause in fork.fails(*script(fork, text, "fix.sh"))
    assert "cannot add to gemlite" in fork.fails(*script(fork, ""), "--series", "gemlite")
    assert snapshot(fork.root) == before

    text = f"cd $1; {fetched}; folder=vllm{SED}cp $OLDPWD/fix.sh vllm/ours.txt"
    options = ("--exclude", "vllm/third_party", "--cwd", fork.folder / "scripts")
    fork.run(*script(fork, text, "fix.sh"), *options, "--", "{site-packages}")
    (patch,) = fork.report("status")["series"]["vllm"]
    assert patch["files"] == ["vllm/engine.py", "vllm/ours.txt"]
