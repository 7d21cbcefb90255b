"""Plain C++ extensions: those that every device builds, and that use neither torch nor CUDA."""

import posixpath
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from vllm_fork import storage
from vllm_fork.build.official import OfficialWheel
from vllm_fork.build.source.build_dir import BuildDir
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File
from vllm_fork.series.stack import Stack
from vllm_fork.text import decode

_NOT_PLAIN = re.compile(r"#\s*include\s*[<\"](torch|ATen|c10|cuda|hip)")
# Upstream's CMake looks for torch, and through it for CUDA, before it defines any target.
_WITHOUT_TORCH = {
    "torch/__init__.py": b"from types import SimpleNamespace\n"
    b"utils = SimpleNamespace(cmake_prefix_path=__path__[0])\n",
    "torch/TorchConfig.cmake": b"add_library(torch INTERFACE IMPORTED)\n",
}


def covering(applied: Stack, changed: list[str]) -> list[str]:
    """Return the extensions that these files go into.

    None at all if any file goes into something else.
    """
    inputs = dict(_plain(applied))
    names = [name for name, files in inputs.items() if not files.isdisjoint(changed)]
    ours = {path for name in names for path in inputs[name]}
    for path in changed:
        search = ("grep", "-I", "-w", "-F", "-e", posixpath.basename(path), applied.tip)
        found, _ = applied.repository.query(*search, "--", "csrc", "cmake", "CMakeLists.txt")
        users = (line.split(":")[1] for line in decode(found).splitlines())
        others = [user for user in users if user not in ours]
        if path not in ours or others not in ([], ["CMakeLists.txt"]):
            return []
    return names


def build(directory: BuildDir, names: list[str], jobs: int, base: OfficialWheel) -> dict[str, File]:
    """Compile the extensions, and return the binaries by their names in the wheel."""
    directory.install(only=("cmake", "ninja"))
    stand_in = write_torch_stub(directory).parent
    objects, installed = directory.folder / "objects", directory.folder / "installed"
    storage.remove(installed)
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or shutil.which("sccache") or "",
        "CMAKE_CXX_FLAGS": f"'-ffile-prefix-map={directory.tree}=.'",
        "VLLM_PYTHON_EXECUTABLE": directory.python,
        "VLLM_TARGET_DEVICE": "empty",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    configure = ["cmake", "-S", ".", "-B", str(objects), "-G", "Ninja", *options]
    directory.run("Configuring", configure, {"PYTHONPATH": str(stand_in)})
    compile_ = ["cmake", "--build", str(objects), f"-j{jobs}", "--target", *names]
    directory.run(f"Compiling {', '.join(names)}", compile_, {"PYTHONPATH": str(stand_in)})
    for name in names:
        install = ["cmake", "--install", str(objects), "--prefix", str(installed), "--strip"]
        directory.run(f"Collecting {name}", [*install, "--component", name])
    files = {p.relative_to(installed).as_posix(): p.read_bytes() for p in installed.rglob("*.so")}
    if len(files) != len(names) or not files.keys() <= base.members.keys():
        raise ForkError(
            f"CMake made {', '.join(files) or 'nothing'}, which the official wheel does not have.",
            "Add --whole, to build all of the wheel.",
        )
    return {path: File(content, base.is_executable(path)) for path, content in files.items()}


def write_torch_stub(directory: BuildDir) -> Path:
    """Write a package that passes for torch in upstream's CMake, and return its folder."""
    for path, content in _WITHOUT_TORCH.items():
        if not (directory.folder / "stand-in" / path).exists():
            storage.write(directory.folder / "stand-in" / path, content)
    return directory.folder / "stand-in" / "torch"


def tags(official: str, files: dict[str, File]) -> str:
    """Return the wheel's tags, raised to the glibc that the new binaries need."""
    minors = (re.findall(rb"\0GLIBC_2\.(\d+)", file.content) for file in files.values())
    needed = max((int(minor) for found in minors for minor in found), default=0)
    return re.sub(r"(?<=manylinux_2_)\d+", lambda old: str(max(int(old[0]), needed)), official)


def _plain(applied: Stack) -> Iterator[tuple[str, set[str]]]:
    """Each extension with its sources and the headers that they include."""
    script = re.sub(r"(?m)^\s*#.*", "", decode(applied.read("CMakeLists.txt")[1] or b""))
    common = script.partition("return()")[0]
    values = dict(re.findall(r"(?m)^set\((\w+)\s+([^)]*)\)", common))
    for name, body in re.findall(r"(?m)^define_extension_target\(\s*(\w+)([^)]*)\)", common):
        expanded = re.sub(r"\$\{(\w+)\}", lambda found: values.get(found[1], ""), body)
        pending, texts = re.findall(r"csrc/[\w./-]+", expanded), {}
        while pending:
            path = pending.pop()
            if path not in texts and (content := applied.read(path)[1]):
                texts[path] = decode(content)
                for header in re.findall(r'#\s*include\s*[<"]([^>"]+)', texts[path]):
                    folders = (posixpath.dirname(path), "csrc")
                    pending += [posixpath.normpath(f"{folder}/{header}") for folder in folders]
        if re.search(r"LANGUAGE\s+CXX", body) and not any(map(_NOT_PLAIN.search, texts.values())):
            yield name, set(texts)
