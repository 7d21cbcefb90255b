"""How far each change in the vLLM series reaches, and whether a splice can follow it there."""

import ast
import fnmatch
import re
from collections.abc import Iterator
from functools import cached_property

from vllm_fork import git
from vllm_fork.build import declarations
from vllm_fork.build.declarations import Unspliceable
from vllm_fork.build.official import VERSION_MODULE, OfficialWheel
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Change
from vllm_fork.series.stack import Stack
from vllm_fork.text import decode

_COMPILED = re.compile(
    r"(csrc|cmake|rust|\.cargo)/.*|CMakeLists\.txt|[^/]*\.cmake|rust-toolchain(\.toml)?|Cargo\.\w+"
    r"|requirements/build(\.txt|/.*)|tools/build_rust\.py"
)
_PACKAGING = re.compile(r"MANIFEST\.in|setup\.cfg|\.gitmodules|(vllm/(.*/)?)?\.gitattributes")
_NOT_SHIPPED = re.compile(
    r"(benchmarks|docker|docs|examples|recipes|requirements|scripts|tests|tools)/.*"
    r"|\..*|[^/]*\.(md|rst|ya?ml)|DCO"
)
_BUILD_SCRIPTS = ("setup.py", "CMakeLists.txt", "cmake", "tools/build_rust.py")
_ENVS = "vllm/envs.py"


def is_shipped(path: str) -> bool:
    """Return whether upstream packages this file, as it does all in top-level `vllm*` folders."""
    return bool(re.match(r"vllm\w*/", path))


def compiled_inputs(changes: list[Change]) -> list[str]:
    """Return the changed paths that go into a compiled artifact."""
    return [change.path for change in changes if _COMPILED.fullmatch(change.path)]


def refusals(stack: Stack, changes: list[Change], wheel: OfficialWheel) -> list[tuple[str, str]]:
    """Return the changed paths that a splice cannot follow, each with the reason."""
    checker = _Checker(stack, wheel)
    reasons = []
    for change in changes:
        try:
            checker.examine(change)
        except Unspliceable as reason:
            reasons.append((change.path, str(reason)))
    return reasons


def refusal(stack: Stack, reasons: list[tuple[str, str]]) -> ForkError:
    """Return the error that names each refused file and its patch."""
    lines = [f"{path} (in {stack.blame(path)}) {reason}" for path, reason in reasons]
    return ForkError(
        f"The official wheel cannot be spliced to match this series:{itemize(lines)}",
        "Such a change needs upstream's own build: `vllm-fork build --from-source`.",
    )


class _Checker:
    def __init__(self, stack: Stack, wheel: OfficialWheel) -> None:
        self.stack = stack
        self.wheel = wheel

    def examine(self, change: Change) -> None:
        path = change.path
        if _COMPILED.fullmatch(path):
            raise Unspliceable("is an input of a compiled artifact")
        if _PACKAGING.fullmatch(path):
            raise Unspliceable("decides what upstream's build packages")
        if is_shipped(path):
            self._shipped(change)
        elif path in declarations.FILES:
            declarations.check(path, *self.stack.read(path))
            if path == declarations.SETUP:
                self._package_data()
        elif path.startswith("requirements/"):
            self._torch(path)  # The rest is carried into METADATA, if the wheel depends on it.
        elif re.search(rf"(?<![\w.-]){re.escape(path)}(?![\w.-])", self._build_scripts):
            raise Unspliceable("is used by upstream's build scripts")
        elif not _NOT_SHIPPED.fullmatch(path) and self._may_be_read(change):
            raise Unspliceable("may be an input of upstream's build; its role is not known")

    def _shipped(self, change: Change) -> None:
        path = change.path
        if any(e and e.mode not in (git.FILE, git.EXECUTABLE) for e in (change.old, change.new)):
            raise Unspliceable("is a link, which a wheel cannot hold")
        if path == VERSION_MODULE or (
            not change.old and (path in self.wheel.members or self._in_fetched_folder(path))
        ):
            raise Unspliceable("is not in the source: upstream's build generates or fetches it")
        if change.old and change.new and path not in self.wheel.members:
            raise Unspliceable("is left out of the official wheel, so its role is not known")
        if f"{path.removesuffix('.proto')}_pb2.py" in self.wheel.members:
            raise Unspliceable("is the source of modules that upstream's build generates")
        if path == _ENVS:
            self._build_variables()

    def _may_be_read(self, change: Change) -> bool:
        """No build names a new file, so it can read one only by way of its folder."""
        folder = change.path.partition("/")[0]
        if change.old or folder not in self._top_level:
            return change.old is not None
        inputs = [*_BUILD_SCRIPTS, "MANIFEST.in", declarations.PYPROJECT, "rust", "csrc"]
        search = ("grep", "--quiet", "--word-regexp", "--fixed-strings", "-e", folder)
        return self.stack.repository.query(*search, self.stack.pin.commit, "--", *inputs)[1]

    def _torch(self, path: str) -> None:
        from vllm_fork.build import dependencies  # Slow to import, and rarely needed.

        dependencies.check_torch(self.stack, path, self.wheel)

    def _package_data(self) -> None:
        """A splice ships every new file anyway. It cannot add one that upstream left out."""
        patterns = declarations.added_package_data(*self.stack.read(declarations.SETUP))
        source = self.stack.repository.entries(self.stack.pin.commit)
        for path in sorted(source.keys() - self.wheel.members.keys()):
            if any(fnmatch.fnmatchcase(path, pattern.replace("**/", "*")) for pattern in patterns):
                raise Unspliceable(f"packages {path}, which the official wheel leaves out")

    def _build_variables(self) -> None:
        """`setup.py` imports `envs.py`, and some of its defaults steer the compiler."""
        used = set(re.findall(r"\benvs\.([A-Z]\w*)", self._build_scripts))
        before, after = (dict(_definitions(source, used)) for source in self.stack.read(_ENVS))
        if changed := sorted(name for name in used if before.get(name) != after.get(name)):
            raise Unspliceable(f"changes {', '.join(changed)}, which upstream's build reads")

    def _in_fetched_folder(self, path: str) -> bool:
        folder = path
        while folder := folder.rpartition("/")[0]:
            if any(name.startswith(f"{folder}/") for name in self.wheel.members):
                return not self.stack.repository.entries(self.stack.pin.commit, folder)
        return False

    @cached_property
    def _build_scripts(self) -> str:
        repository = self.stack.repository
        scripts = repository.entries(self.stack.pin.commit, *_BUILD_SCRIPTS).values()
        text = decode(b"\n".join(repository.blobs(entry.id for entry in scripts)))
        return re.sub(r"(?m)^\s*#.*", "", text)

    @cached_property
    def _top_level(self) -> list[str]:
        listing = self.stack.repository.text("ls-tree", "-z", "--name-only", self.stack.pin.commit)
        return listing.split("\0")


def _definitions(source: bytes | None, names: set[str]) -> Iterator[tuple[object, str]]:
    """The file is long, so only the parts of it that mention one of the names are searched."""
    mention = re.compile("|".join(names).encode())
    lines = [n for n, text in enumerate((source or b"").splitlines(), 1) if mention.search(text)]
    pending: list[ast.AST] = [declarations.parse_python(source)]
    for node in pending:
        if isinstance(node, ast.stmt | ast.expr) and not any(
            node.lineno <= line <= (node.end_lineno or line) for line in lines
        ):
            continue
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and key.value in names:
                    yield key.value, ast.dump(value)
