"""A miniature vLLM and gemlite, packaged as the real ones are. The bytes never vary."""

import base64
import hashlib
import io
import struct
import tarfile
import zipfile
import zlib

STAMP = "4cc0dd4cb"
ENGINE = "".join(f"line_{number} = {number}\n" for number in range(1, 41))
VERSION_MODULE = """\
__version__ = version = '1.0.0'
__version_tuple__ = version_tuple = (1, 0, 0)
__commit_id__ = commit_id = 'g{}'
"""
SETUP = """\
def get_requirements():
    return [req for req in read("cuda.txt") if not "cubin" in req]

jobs = envs.MAX_JOBS
setup(
    install_requires=get_requirements(),
    extras_require={
        "audio": ["av", "scipy"],
        "video": computed(),
    },
)
"""
PYPROJECT = """\
[build-system]
requires = ["setuptools"]

[project]
name = "vllm"

[project.scripts]
vllm = "vllm.cli:main"

[project.entry-points."vllm.general_plugins"]
resolver = "vllm.cli:main"

[tool.ruff]
line-length = 88
"""
ENVS = 'variables = {\n    "MAX_JOBS": lambda: None,\n    "VLLM_PORT": lambda: 1,\n}\n'
VLLM = {
    ".gitignore": "hidden.py\n",
    "CMakeLists.txt": 'execute_process(COMMAND "${CMAKE_SOURCE_DIR}/tools/generate.py")\n',
    "LICENSE": "The licence of vLLM\n",
    "README.md": "About vLLM\n",
    "csrc/ops.cu": "// a kernel\n",
    "proto/api.proto": "// read by something\n",
    "pyproject.toml": PYPROJECT,
    "requirements/common.txt": "numpy  # arrays\nrequests >= 2.0\n",
    "requirements/cuda.txt": "-r common.txt\n\ntorch==2.14.0\nkernel-cubin==1\n",
    "requirements/rocm.txt": "-r common.txt\n",
    "setup.py": SETUP,
    "tests/test_engine.py": "def test(): ...\n",
    "tools/generate.py": "print('generated')\n",
    "tools/lint.py": "print('linted')\n",
    "vllm/__init__.py": "from ._version import __version__\n",
    "vllm/cli.py": "def main():\n    print('stock')\n",
    "vllm/crlf.txt": "one\r\ntwo\r\n",
    "vllm/engine.py": ENGINE,
    "vllm/envs.py": ENVS,
    "vllm/hidden.py": "ignored_by_git = True\n",
    "vllm/launch.sh": "#!/bin/sh\n",
    "vllm/logo.bin": "\0\1\2",
    "vllm/third_party/__init__.py": "",
    "vllm/x_in_source_only.py": "value = 1\n",
}
EXECUTABLE_IN_WHEEL = {"vllm/launch.sh", "vllm/vllm-rs"}
EXECUTABLE = EXECUTABLE_IN_WHEEL | {"vllm/x_in_source_only.py"}
GENERATED = {
    "PKG-INFO": "Name: vllm\n",
    "setup.cfg": "[egg_info]\ntag_build = \n",
    "vllm.egg-info/SOURCES.txt": "setup.py\n",
    "vllm/_version.py": VERSION_MODULE.format(STAMP),
}
GEMLITE = {
    "LICENSE": "The licence of gemlite\n",
    "gemlite/__init__.py": "kernel = 'stock'\n",
    "gemlite/vllm/backend.py": "plugin = True\n",
    "gemlite/vllm_notes.txt": "not in the excluded folder\n",
    "setup.py": "setup()\n",
}
REQUIRES = """\
Requires-Dist: numpy
Requires-Dist: requests>=2.0
Requires-Dist: torch==2.14.0
Provides-Extra: audio
Requires-Dist: av; extra == "audio"
Requires-Dist: scipy; extra == "audio"
Provides-Extra: video
"""


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def source_archive(top, files, extra_members=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{top}/{path}")
            member.size, member.mode = len(text.encode()), 0o775 if path in EXECUTABLE else 0o664
            tar.addfile(member, io.BytesIO(text.encode()))
        for member in extra_members:
            tar.addfile(member)
    plain = buffer.getvalue()
    # One uncompressed gzip block, so that no zlib has a say in the checksum.
    block = struct.pack("<BHH", 1, len(plain), len(plain) ^ 0xFFFF) + plain
    return b"\x1f\x8b\x08" + bytes(7) + block + struct.pack("<LL", zlib.crc32(plain), len(plain))


def official_wheel(
    changes=None, stamp=STAMP, requires=REQUIRES, architecture="x86_64", version="1.0.0"
):
    info = f"vllm-{version}.dist-info"
    files = {path: text for path, text in VLLM.items() if path.startswith("vllm/")} | {
        "vllm/_C.abi3.so": f"compiled for {architecture}",
        "vllm/_version.py": VERSION_MODULE.format(stamp).replace("1.0.0", version),
        "vllm/third_party/fetched/kernel.py": "from_another_repository = True\n",
        "vllm/vllm-rs": "a program",
        f"{info}/licenses/LICENSE": VLLM["LICENSE"],
        f"{info}/METADATA": f"Metadata-Version: 2.4\nName: vllm\nVersion: {version}\n"
        f"License-File: LICENSE\n{requires}\n{VLLM['README.md']}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n"
        f"Tag: cp38-abi3-linux_{architecture}\n",
        f"{info}/entry_points.txt": "[console_scripts]\nvllm = vllm.cli:main\n\n"
        "[vllm.general_plugins]\nresolver = vllm.cli:main\n",
        f"{info}/top_level.txt": "vllm\n",
    }
    files = {path: text for path, text in (files | (changes or {})).items() if text is not None}
    return wheel_of(files, info)


def wheel_of(files, info):
    """A wheel's bytes, with a RECORD in the folder `info`."""
    rows = [f"{path},{record_entry(text.encode())}\n" for path, text in files.items()]
    files[f"{info}/RECORD"] = "".join(rows) + f"{info}/RECORD,,\n"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in files.items():
            member = zipfile.ZipInfo(path, (2026, 1, 2, 3, 4, 6))
            member.external_attr = (0o100755 if path in EXECUTABLE_IN_WHEEL else 0o100644) << 16
            archive.writestr(member, text)
    return buffer.getvalue()


def release(version, changes, **options):
    """The files of another release, which differs from 1.0.0 by `changes`."""
    files = {path: text for path, text in (VLLM | changes).items() if text is not None}
    packaged = {path: text for path, text in changes.items() if path.startswith("vllm/")}
    found = {f"vllm-{version}.tar.gz": source_archive(f"vllm-{version}", files | GENERATED)}
    for arch in ("x86_64", "aarch64"):
        name = f"vllm-{version}-cp38-abi3-manylinux_2_28_{arch}.whl"
        found[name] = official_wheel(packaged, architecture=arch, version=version, **options)
    return found


def record_entry(content):
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"sha256={digest},{len(content)}"


SOURCE_NAME = "vllm-1.0.0.tar.gz"
WHEEL_NAME = "vllm-1.0.0-cp38-abi3-manylinux_2_28_x86_64.whl"
ARM_WHEEL_NAME = WHEEL_NAME.replace("x86_64", "aarch64")
GEMLITE_NAME = "gemlite-0.5.tar.gz"
RELEASES = {
    SOURCE_NAME: source_archive("vllm-1.0.0", VLLM | GENERATED),
    WHEEL_NAME: official_wheel(),
    ARM_WHEEL_NAME: official_wheel(architecture="aarch64"),
    GEMLITE_NAME: source_archive("gemlite-0.5", GEMLITE),
}
# Users' fork.toml files hold ids like these, so importing an archive may never give others.
COMMIT = "de5a442b44063e926fbf71b881b2f920e8f7daa2"
GEMLITE_COMMIT = "07c871a28b81e5dfddd5aad673b1e2953469ff4d"

FORK_TOML = f"""\
format = 1

[release]
label = "gemlite"
number = 1

[pins.vllm]
version = "1.0.0"
sha256 = "{sha256(RELEASES[SOURCE_NAME])}"
commit = "{COMMIT}"

[pins.vllm.wheels]
x86_64 = "{sha256(RELEASES[WHEEL_NAME])}"
aarch64 = "{sha256(RELEASES[ARM_WHEEL_NAME])}"

[pins.gemlite]
version = "0.5"
sha256 = "{sha256(RELEASES[GEMLITE_NAME])}"
commit = "{GEMLITE_COMMIT}"

[pins.gemlite.vendor]
package = "gemlite"
into = "ours/_vendor/gemlite"
exclude = ["vllm"]
"""
