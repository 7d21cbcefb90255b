"""`--only` and `--without`, and the features of `fork.toml` as the series changes."""

import codecs
import json
import tomllib

import pytest

import miniature
from sandbox import engine_with, members, write
from vllm_fork.pysource import imports

FEATURES = """
[features.fast]
patches = [
    "fast.patch",  # The first.
    "fast-*.patch",
]
overlay = ["ours/fast"]
pins = ["gemlite"]

[features.clock]
patches = ["clock.patch"]
overlay = ["ours/clock*"]
"""
FAST = "from ours.fast import go\n"


def add_features(fork, text):
    with (fork.patchset / "fork.toml").open("a") as file:
        file.write(text)


def patches_of(fork):
    features = tomllib.loads((fork.patchset / "fork.toml").read_text())["features"]
    return {name: feature["patches"] for name, feature in features.items()}


def manifest(wheel):
    return json.loads(members(wheel)["dist-info/fork-manifest.json"])


@pytest.fixture
def parts(fork):
    fork.add_patch("always", {"vllm/always.py": "value = 1\n"})
    fork.add_patch("fast", engine_with(line_28="fast") | {"vllm/fast.py": FAST})
    entry_point = miniature.PYPROJECT.replace("resolver =", 'go = "ours.fast:go"\nresolver =')
    requirements = miniature.VLLM["requirements/cuda.txt"] + "triton\n"
    fork.add_patch(
        "fast-setup", {"pyproject.toml": entry_point, "requirements/cuda.txt": requirements}
    )
    fork.add_patch("clock", engine_with(line_28="fast", line_30="clock"))
    overlay = {"fast/__init__.py": "def go(): ...\n", "clock.py": "ticks = 1\n"}
    write(fork.patchset / "overlay/ours", overlay)
    add_features(fork, FEATURES)
    return fork


@pytest.mark.slow
def test_a_feature_that_is_left_out_leaves_no_trace(parts):
    default, wheel = parts.build(), parts.build("--only", "clock")
    whole, files = members(default), members(wheel)
    assert whole.keys() - files.keys() == {
        "vllm/fast.py",
        "ours/fast/__init__.py",
        "ours/_vendor/gemlite/__init__.py",
        "ours/_vendor/gemlite/vllm_notes.txt",
        "dist-info/licenses/gemlite/LICENSE",
    }
    assert {"vllm/engine.py": files["vllm/engine.py"].decode()} == engine_with(line_30="clock")
    for name, text in (
        ("METADATA", b"triton"),
        ("entry_points.txt", b"go ="),
        ("licenses/NOTICE", b"fast"),
    ):
        assert text in whole[f"dist-info/{name}"]
        assert text not in files[f"dist-info/{name}"]
    assert "+gemlite.1.features.clock.g" in wheel.name
    assert (manifest(default)["features"], manifest(wheel)["features"]) == (
        ["clock", "fast"],
        ["clock"],
    )
    assert list(manifest(wheel)["pins"]) == ["vllm"]

    assert parts.build("--without", "fast") == wheel
    assert parts.build("--only", "fast,clock") == default
    bare = members(parts.build("--only", "none"))
    assert files.keys() - bare.keys() == {"ours/clock.py"}
    assert bare["vllm/engine.py"].decode() == miniature.ENGINE
    assert "vllm/always.py" in bare


@pytest.mark.slow
def test_features_go_with_another_release_whose_conflict_they_leave_out(parts):
    parts.release("0.9.0", engine_with(line_28="theirs"))
    parts.run("build", "--for", "0.9.0", status=1)
    engine = members(parts.build("--for", "0.9.0", "--only", "clock"))["vllm/engine.py"]
    assert {"vllm/engine.py": engine.decode()} == engine_with(line_28="theirs", line_30="clock")


@pytest.mark.slow
def test_a_feature_can_name_a_patch_of_a_vendored_series(fork):
    fork.add_patch("tune", {"gemlite/__init__.py": "kernel = 'tuned'\n"}, series="gemlite")
    add_features(fork, '[features.tuned]\npatches = ["gemlite/tune.patch"]\n')
    files = members(fork.build("--without", "tuned"))
    assert files["ours/_vendor/gemlite/__init__.py"] == b"kernel = 'stock'\n"


@pytest.mark.slow
def test_a_patch_without_its_base_is_refused_until_its_feature_needs_it(parts):
    parts.add_patch("faster", {"vllm/fast.py": FAST + "go()\n"})
    parts.add_patch("caller", {"vllm/caller.py": "from vllm.fast import go\n"})
    add_features(parts, '[features.faster]\npatches = ["faster.patch"]\n')
    add_features(parts, '[features.caller]\npatches = ["caller.patch"]\n')
    for feature, fault in ("faster", "conflict:"), ("caller", "`vllm.fast.go` no longer exists"):
        refusal = parts.run("build", "--only", feature, status=1).stderr
        assert fault in refusal
        assert "its feature's `needs`" in refusal

    add_features(parts, 'needs = ["fast"]\n')
    assert manifest(parts.build("--only", "caller"))["features"] == ["caller", "fast"]
    assert "caller needs fast" in parts.fails("build", "--without", "fast")


@pytest.mark.slow
def test_a_dangling_import_or_entry_point_is_refused(parts):
    parts.configure('    "fast-*.patch",\n', "")
    parts.add_patch("stray", {"vllm/stray.py": "def f():\n    import ours.fast\n"})
    write(parts.patchset, {"overlay/ours/user.py": "from ._vendor.gemlite import kernel\n"})
    assert parts.fails("build", "--only", "clock", status=1).splitlines()[1:4] == [
        "  patchset/overlay/ours/user.py needs ours._vendor.gemlite",
        "  pyproject.toml (in fast-setup.patch) needs ours.fast",
        "  vllm/stray.py (in stray.patch) needs ours.fast",
    ]


@pytest.mark.parametrize(
    ("source", "needed"),
    [
        ("from . import b", ["a.b"]),
        ("importlib.import_module('a.b')", ["a.b"]),
        ("if TYPE_CHECKING:\n import a.b\nelse:\n import a.c", ["a.c"]),
        ("if find_spec('a.b'):\n import a.b", []),
        ("if not find_spec('a.b'):\n import a.c", ["a.c"]),
        ("if find_spec('a.b') is None:\n import a.c", ["a.c"]),
        ("try:\n import a.b\nexcept ImportError:\n import a.c", ["a.c"]),
        ("try:\n import a.b\nexcept KeyError:\n pass", ["a.b"]),
        ("with suppress(ModuleNotFoundError):\n import a.b", []),
    ],
)
def test_an_import_is_needed_unless_its_code_can_do_without(source, needed):
    assert list(imports.needed("a/user.py", source.encode())) == needed


def test_a_bad_choice_is_named(fork):
    assert "This fork has none" in fork.fails("build", "--only", "fast")
    add_features(fork, FEATURES)
    assert "did you mean clock?" in fork.fails("build", "--without", "clok")
    assert "There is no feature ''" in fork.fails("build", "--only", "")
    refusal = fork.fails("build", "--only", "clock")
    assert "fast.patch in `features.fast.patches`" in refusal
    assert "ours/fast in `features.fast.overlay`" in refusal


@pytest.mark.slow
def test_drop_park_and_rebase_keep_the_features_true(parts):
    file = parts.patchset / "fork.toml"
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    parts.run("park", "clock")
    assert manifest(parts.build("--only", "clock"))["parked"]["vllm"][0]["name"] == "clock.patch"

    assert "changed patchset/fork.toml" in parts.run("drop", "fast-setup").stdout
    assert patches_of(parts) == {"fast": ["fast.patch"], "clock": ["clock.patch"]}
    assert b'"fast.patch",  # The first.\r\n' in file.read_bytes()
    parts.run("drop", "clock")
    assert patches_of(parts)["clock"] == []
    parts.release("1.1.0", engine_with(line_28="fast") | {"vllm/fast.py": FAST})
    assert parts.outcomes("rebase")["fast"] == "merged"
    assert patches_of(parts)["fast"] == []
    assert parts.report("status")["pins"]["vllm"]["version"] == "1.1.0"


@pytest.mark.slow
def test_a_patch_that_export_renames_stays_in_its_feature(parts):
    parts.run("edit")
    parts.commit("Tell the time", {"vllm/time.py": "now = 0\n"}, "--amend")
    parts.run("export")
    assert patches_of(parts)["clock"] == ["tell-the-time.patch"]

    parts.git("reset", "--hard", "HEAD^")
    parts.commit("Start over", {"vllm/new.py": "now = 1\n"}, "--date=2026-05-05T00:00:00Z")
    assert "tell-the-time.patch of the feature clock is gone" in parts.run("export").stderr
    assert patches_of(parts)["clock"] == []


@pytest.mark.slow
def test_the_gate_leaves_out_the_tests_of_an_absent_feature(gated):
    gated.start_on()
    gated.add_patch("two", engine_with(line_2="ours"))
    changed = "tests/test_engine.py::test_line[2]"
    own = "def test():\n    from vllm import engine\n    assert engine.line_2 == 'ours'\n"
    write(gated.root, {"checks/test_two.py": own, "checks/test_any.py": "def test(): ...\n"})
    gated.settings(f'[differences]\n"{changed}" = "We change it."\n', own=["checks"])
    tests = json.dumps(["checks/test_tw*.py", changed])
    add_features(gated, f'[features.two]\npatches = ["two.patch"]\ntests = {tests}\n')
    assert "checks/test_two.py" in gated.run("gate", "--list").stdout

    verdict = gated.gate("--without", "two")
    assert verdict["counts"] == {"own": {"passed": 1}, "upstream": {"passed": 3}}
    assert list(verdict["excluded"]) == ["checks/test_two.py"]
    assert verdict["variant"]["features"] == []
