"""Check the tools before a build starts, and name them, since they decide its bytes."""

import itertools
import os
import re
import shlex
import shutil
import sysconfig
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from vllm_fork import console, process, storage
from vllm_fork.build.source.pytorch import Torch
from vllm_fork.errors import ForkError, itemize
from vllm_fork.process import CommandFailed

# A toolkit may be only the compiler. Torch needs these libraries too, and vLLM links libcuda.
_CUDA_PROBE = """\
#include <cublas_v2.h>
#include <cusparse.h>
#include <nvrtc.h>
__global__ void probe() {}
"""
# The compilers and CMake read these. Ninja would not notice a change, and CMake remembers them.
_FLAGS = re.compile(
    r"(C|CPP|CXX|CUDA|LD|RUST)FLAGS|CC|CUDACXX|NVCC_\w+_FLAGS|NVCC_CCBIN"
    r"|CMAKE_(ARGS|PREFIX_PATH|TOOLCHAIN_FILE)|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH"
)


def cxx_command() -> list[str]:
    """Return the C++ compiler that `CXX` names, with any launcher before it and flags after it."""
    try:
        words = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    except ValueError as error:
        raise ForkError(f"CXX is not a command: {error}.") from None
    if words[0].startswith("-"):
        raise ForkError(f"CXX is not a command: it starts with the option {words[0]}.")
    return words


def _inherited_flags() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if value and _FLAGS.fullmatch(name)}


@dataclass
class Toolchain:
    """The versions, problems and variables that the checks have found so far."""

    versions: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=_inherited_flags)
    cuda_major: str | None = None
    architectures: list[str] = field(default_factory=list)
    torch: Torch | None = None
    """The user's own, whose Python the build then runs on."""

    def check_cxx(self, cmake: str, for_cuda: bool) -> None:
        """Check the C++ compiler and Python's headers.

        `cmake` is upstream's script, in which what follows `return()` is for GPUs.
        """
        compiler = cxx_command()
        if banner := self._version(compiler, "install it, or name a compiler in CXX"):
            script = cmake if for_cuda else cmake.partition("return()")[0]
            bounds = re.findall(r'CXX_COMPILER_VERSION\s+VERSION_LESS\s+"?([\d.]+)', script)
            match = re.search(r"\) (\d+(?:\.\d+)+)", banner)
            least = max(map(Version, ["0", *bounds]))
            if match and "Free Software" in banner and Version(match[1]) < least:
                self.problems.append(f"upstream needs GCC {least}, not {match[1]}; name it in CXX")
            self.variables["CXX"] = shlex.join(compiler)
            self._builds([*compiler, "-std=c++20", "-c"], "probe.cpp", "#include <concepts>\n")
        headers = self.torch.python_headers if self.torch else sysconfig.get_path("include")
        if not Path(headers, "Python.h").exists():
            self.problems.append("Python's headers are missing (python3-dev on Debian and Ubuntu)")
        if not (shutil.which("ccache") or shutil.which("sccache")):
            console.warn("ccache is not installed, so nothing compiled is reused on the next pin.")

    def check_cuda(self, wanted: str | None) -> None:
        home = os.environ.get("CUDA_HOME")
        nvcc = str(Path(home, "bin/nvcc").absolute()) if home else shutil.which("nvcc") or "nvcc"
        banner = self._version([nvcc], "install the CUDA toolkit, or name it in CUDA_HOME")
        listed = wanted or os.environ.get("TORCH_CUDA_ARCH_LIST") or _installed_gpus()
        architectures = sorted(set(re.findall(r"[^\s,;]+", listed)))
        if not architectures:
            self.problems.append("there is no GPU to build for; name some with --cuda-arch 8.0,9.0")
        if not (release := re.search(r"release (\d+)\.", banner)):
            return
        self.cuda_major = release[1]
        numbers = re.findall(rb"compute_(\d+)(\d)", process.run([nvcc, "--list-gpu-arch"]))
        known = [b".".join(number).decode() for number in numbers]
        for architecture in architectures:
            if re.sub(r"[af]?(\+PTX)?$", "", architecture) not in known:
                self.problems.append(
                    f"nvcc cannot build for {architecture}; it knows {', '.join(known)}"
                )
            else:
                self.architectures.append(architecture)
        *_, host = itertools.takewhile(lambda word: not word.startswith("-"), cxx_command())
        home = home or _home_of(nvcc)
        stubs = [f"-L{home}/{folder}/stubs" for folder in ("lib64", "lib")]
        link = [nvcc, "-ccbin", host, "-shared", "-Xcompiler=-fPIC", "-cudart=none", *stubs]
        self._builds([*link, "-lcuda"], "probe.cu", _CUDA_PROBE)
        self.versions.append(" ".join(architectures))
        self.variables |= {
            "CUDA_HOME": str(Path(home).absolute()),
            "CUDAHOSTCXX": shutil.which(host) or host,
            "TORCH_CUDA_ARCH_LIST": " ".join(architectures),
        }

    def check_torch(self, requirements: list[str]) -> None:
        """Check the user's torch, if there is one, against the wheel's requirements and nvcc."""
        if self.torch:
            self.problems += self.torch.mismatches(requirements, self.cuda_major)
            self.versions.append(str(self.torch))
            self.variables["TORCH_INSTALL_PREFIX"] = f"{self.torch.folders[0]}/torch"

    def check_rust(self) -> None:
        self._version(["cargo"], "it is needed to build vllm-rs; install Rust")
        self.variables["VLLM_REQUIRE_RUST_FRONTEND"] = "1"  # Or a failure would leave it out.

    def check_disk(self, gibibytes: int) -> None:
        if (free := shutil.disk_usage(storage.cache()).free >> 30) < gibibytes:
            self.problems.append(f"{storage.cache()} has {free} GiB free, of {gibibytes} needed")

    def require(self) -> None:
        """Raise one error that names every problem, if there is any."""
        if self.problems:
            raise ForkError(
                f"This machine cannot build from source yet:{itemize(self.problems, 20)}",
                "Nothing was compiled.",
            )

    def _version(self, command: list[str], remedy: str) -> str:
        try:
            banner = process.run([*command, "--version"]).decode(errors="replace")
        except ForkError:
            self.problems.append(f"{command[0]} cannot be run; {remedy}")
            return ""
        self.versions.append(next(iter(re.findall(r".*\d+\.\d+.*", banner)), command[0]))
        return banner

    def _builds(self, command: list[str], name: str, text: str) -> None:
        with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
            Path(folder, name).write_text(text)
            try:
                process.run([*command, name], cwd=Path(folder))
            except CommandFailed as failure:
                self.problems.append(f"{command[0]} cannot build a trivial file:{failure.tail}")


def _home_of(nvcc: str) -> str:
    """The one on the path may be a script that runs the real one, so ask it."""
    steps = process.run(["sh", "-c", '"$0" --dryrun -c probe.cu 2>&1 || true', nvcc]).decode()
    top = re.search(r"(?m)^#\$ TOP=(.*)$", steps)
    return str(Path(top[1]).resolve() if top else Path(nvcc).resolve().parents[1])


def _installed_gpus() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        return process.run(query).decode()
    except ForkError:
        return ""
