"""`--base-wheel`: a splice into another official build of the same source."""

import json

import pytest

import miniature
from miniature import official_wheel
from sandbox import engine_with, members, write


def other_build(fork, local="cu129", changes=None, version="1.0.0", **options):
    version, architecture = f"{version}+{local}", options.get("architecture", "x86_64")
    name = f"vllm-{version}-cp38-abi3-manylinux_2_35_{architecture}.whl"
    changes = {"vllm/_C.abi3.so": f"compiled for {local}"} | (changes or {})
    write(fork.folder, {name: official_wheel(changes, version=version, **options)})
    return fork.folder / name


def test_the_series_is_spliced_into_the_other_build(fork):
    fork.add_patch("ours", engine_with(line_30="ours"))
    base = other_build(fork, architecture="aarch64")
    wheel = fork.build("--base-wheel", base)
    files = members(wheel)
    assert files["vllm/_C.abi3.so"] == b"compiled for cu129"
    assert b"line_30 = 'ours'" in files["vllm/engine.py"]
    assert wheel.name.startswith("vllm-1.0.0+gemlite.1.base.cu129.g")
    assert wheel.name.endswith("-cp38-abi3-manylinux_2_35_aarch64.whl")
    manifest = json.loads(files["dist-info/fork-manifest.json"])
    identity = {"name": base.name, "sha256": miniature.sha256(base.read_bytes())}
    assert manifest["official_wheel"] == manifest["variant"]["base_wheel"] == identity

    assert "is not for x86_64" in fork.fails("build", "--base-wheel", base, "--arch", "x86_64")
    rebuilt = other_build(fork, changes={"vllm/_C.abi3.so": "again"}, architecture="aarch64")
    assert fork.build("--base-wheel", rebuilt).name != wheel.name
    assert not wheel.exists()
    assert "cpu" in fork.build("--base-wheel", other_build(fork, "cpu")).name


def test_each_build_gets_the_requirements_of_its_device(fork):
    cuda = miniature.VLLM["requirements/cuda.txt"] + "for-cuda\n"
    rocm = miniature.VLLM["requirements/rocm.txt"] + "for-rocm\n"
    fork.add_patch("needs", {"requirements/cuda.txt": cuda, "requirements/rocm.txt": rocm})
    for local, wanted, unwanted in (
        ("cu129", b"for-cuda", b"for-rocm"),
        ("rocm700", b"for-rocm", b"for-cuda"),
    ):
        wheel = fork.build("--base-wheel", other_build(fork, local))
        assert wanted in members(wheel)["dist-info/METADATA"]
        assert unwanted not in members(wheel)["dist-info/METADATA"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"changes": engine_with(line_1="other")}, "vllm/engine.py differs"),
        ({"stamp": "abcdef123"}, "it was built from commit abcdef123"),
        ({"stamp": "", "version": "1.0.1"}, "it is not of release 1.0.0"),
        ({"stamp": "abcdef123", "version": "1.0.1"}, "add --for 1.0.1"),
        ({"changes": {"../outside.so": ""}}, "has paths that lead out of it"),
    ],
)
def test_a_wheel_of_other_source_is_refused(fork, options, reason):
    assert reason in fork.fails("build", "--base-wheel", other_build(fork, **options))
    assert not (fork.root / "dist").exists()


def test_it_may_share_the_stamp_of_the_releases_own_wheel(fork):
    fork.publish(miniature.WHEEL_NAME, official_wheel(stamp="abcdef123"))
    wheel = fork.build("--base-wheel", other_build(fork, stamp="abcdef123"))
    stamps = json.loads(members(wheel)["dist-info/fork-manifest.json"])["stamps"]
    assert stamps == {"wheel": "abcdef123", "source": miniature.STAMP}


def test_what_is_no_official_wheel_is_named(fork):
    text = miniature.WHEEL_NAME
    mac = "vllm-1.0.0+cpu-cp312-cp312-macosx_11_0_arm64.whl"
    write(fork.folder, {text: "Not found", "vllm (1).whl": "", mac: ""})
    for file, reason in {
        "absent.whl": "There is no file",
        text: "is not a wheel",
        "vllm (1).whl": "is not the name of a vLLM wheel",
        mac: "is for neither x86_64 nor aarch64",
        fork.build(): "that `vllm-fork build` made",
    }.items():
        assert reason in fork.fails("build", "--base-wheel", fork.folder / file)


def test_a_url_is_checked_and_downloaded_once(fork):
    base = other_build(fork)
    path = "/other/" + base.name.replace("+", "%2B")
    url = fork.index.url.removesuffix("/simple/") + path
    assert "404" in fork.fails("build", "--base-wheel", url)
    fork.index.pages[path] = b"Please sign in"
    assert "is not a wheel" in fork.fails("build", "--base-wheel", url)
    fork.index.pages[path] = base.read_bytes()
    assert "Wrong checksum" in fork.fails("build", "--base-wheel", f"{url}#sha256={'0' * 64}")
    wheel = fork.build("--base-wheel", url)
    fork.index.stop()
    for given in url, f"{url}#sha256={miniature.sha256(base.read_bytes())}", base:
        assert fork.build("--base-wheel", given) == wheel


@pytest.mark.slow
def test_the_gate_compares_with_the_base_wheel(gated):
    gated.start_on()
    base = other_build(gated, version="1.1.0", requires="")
    verdict = gated.gate(gated.build("--base-wheel", base))
    assert verdict["official_wheel"]["sha256"] == miniature.sha256(base.read_bytes())
    assert verdict["variant"]["base_wheel"]["name"] == base.name
