"""A fork whose miniature vLLM requires three miniature packages."""

import difflib

import miniature
from sandbox import write

MODEL = "".join(f"size_{number} = {number}\n" for number in range(1, 31))
# How FlashInfer chooses between prebuilt kernels, those it compiled earlier, and its sources.
JIT_SETTINGS = """\
import importlib.util
import pathlib
from .._build_meta import __version__ as flashinfer_version

FLASHINFER_CACHE_DIR = pathlib.Path("cache")
has_prebuilt = importlib.util.find_spec("flashinfer_jit_cache") is not None
bundled = pathlib.Path(__file__).parents[1] / "data" / "aot"
workspace = FLASHINFER_CACHE_DIR / flashinfer_version / "90a"
"""
PACKAGES = {
    "transformers": {
        "transformers/__init__.py": "",
        "transformers/model.py": MODEL,
        "transformers/engine.py": "also = 'a name of vLLM'\n",
    },
    "flashinfer_python": {
        "flashinfer/__init__.py": "",
        "flashinfer/_build_meta.py": "__version__ = '0.6'\n",
        "flashinfer/artifacts.py": "retries = 1\n",
        "flashinfer/jit/__init__.py": "",
        "flashinfer/jit/env.py": JIT_SETTINGS,
        "flashinfer/data/csrc/norm.cu": "// stock\n",
    },
    "xgrammar": {
        "xgrammar/__init__.py": "fast = False\n",
        "xgrammar/bindings.so": "compiled",
        "xgrammar/include/grammar.h": "// stock\n",
    },
}
REQUIRED = "flashinfer-python==0.6\ntransformers>=5.0\nxgrammar==1\n"


def wheel(name, version, changes=None, tag="py3-none-any"):
    """A wheel's file name and its bytes."""
    info = f"{name}-{version}.dist-info"
    files = PACKAGES.get(name, {}) | (changes or {})
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    return f"{name}-{version}-{tag}.whl", miniature.wheel_of(files, info)


def model_with(**sizes):
    text = MODEL
    for name, value in sizes.items():
        text = text.replace(f"{name} = {name.removeprefix('size_')}\n", f"{name} = {value!r}\n")
    return {"transformers/model.py": text}


def diff(changes, prefix=""):
    """What `diff -u` gives for files of any of the projects."""
    stock = miniature.VLLM | {p: t for files in PACKAGES.values() for p, t in files.items()}
    lines = []
    for path, text in changes.items():
        old, name = stock.get(path, ""), prefix + path
        sides = f"a/{name}" if path in stock else "/dev/null", f"b/{name}"
        lines += difflib.unified_diff(old.splitlines(True), text.splitlines(True), *sides)
    return "".join(lines)


class DependenciesFork:
    def __init__(self, gated):
        self.gated = gated
        self.offer("transformers", "4.9")
        self.offer("transformers", "5.0")
        self.offer("flashinfer_python", "0.6")
        self.offer("xgrammar", "1", tag="cp38-abi3-manylinux_2_28_x86_64")
        self.require("1.1.0", REQUIRED)
        self.run("rebase")

    def __getattr__(self, name):
        return getattr(self.gated, name)

    def offer(self, *args, **options):
        """Put a package's release on the index, and return the path of a copy."""
        name, content = wheel(*args, **options)
        self.index.files[name] = content
        write(self.folder, {f"wheels/{name}": content})
        return self.folder / "wheels" / name

    def require(self, version, requirements, changes=None):
        """Release a vLLM with these requirements."""
        files = {
            "requirements/common.txt": requirements,
            "requirements/cuda.txt": "-r common.txt\n",
        }
        files = self.upstream(version, files | (changes or {}))
        lines = "".join(f"Requires-Dist: {line}\n" for line in requirements.split())
        self.release(version, files, requires=lines)

    def add(self, name, changes, *options, prefix="", **expected):
        write(self.folder, {f"{name}.patch": diff(changes, prefix)})
        return self.run("add", self.folder / f"{name}.patch", *options, **expected)

    def versions(self):
        return {name: pin["version"] for name, pin in self.report("status")["pins"].items()}

    def patch_names(self):
        series = self.report("status")["series"].items()
        return {name: [patch["name"] for patch in patches] for name, patches in series if patches}

    def stock_wheels(self):
        name = miniature.WHEEL_NAME.replace("1.0.0", "1.1.0")
        write(self.folder, {f"wheels/{name}": self.index.files[name]})
        return [path for path in (self.folder / "wheels").iterdir() if "-4.9-" not in path.name]
