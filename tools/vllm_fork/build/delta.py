"""The delta: a small program that turns a stock install into what our wheels would install."""

import re
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from vllm_fork import console, storage
from vllm_fork.build import dist, installer, official
from vllm_fork.build.installer import archive, distribution, install
from vllm_fork.build.installer.distribution import Distribution, Stock
from vllm_fork.build.installer.transaction import File
from vllm_fork.build.official import FETCHED_FOLDERS, VERSION_MODULE, OfficialWheel
from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.package_index.artifact import Artifact

NONE_FROM_SOURCE = "A build from source has no delta: its compiled code needs the whole wheel."
_PACKAGE = "vllm_delta"
# Any Python can read this much.
_MAIN = f"""\
import sys

try:
    if sys.version_info < (3, 10):
        raise ImportError("it is older than Python 3.10")
    from {_PACKAGE}.command import main
except ImportError as error:
    sys.stderr.write("error: %s cannot run this: %s.\\n" % (sys.executable, error))
    sys.stderr.write("Use the Python that runs vLLM.\\n")
    sys.exit(2)

sys.exit(main())
"""


def write_for(folder: Path, wheel: BuiltWheel, base: Artifact) -> Path:
    """Write the delta of a wheel that was spliced into `base`, and of those that it requires."""
    with ExitStack() as resources:
        artifacts = [base, *wheel.official_packages]
        bases = [resources.enter_context(official.open_wheel(artifact)) for artifact in artifacts]
        return write(folder, list(zip(wheel.checked_paths(), bases, strict=True)))


def write(folder: Path, wheels: Sequence[tuple[Path, OfficialWheel]]) -> Path:
    """Write one delta for these spliced wheels, each with its base, and return its path.

    The first wheel is vLLM's, and gives the delta its name.
    """
    target = folder / wheels[0][0].with_suffix(dist.DELTA_SUFFIX).name
    console.say(f"Writing {target.name}")
    distributions = []
    for path, base in wheels:
        with zipfile.ZipFile(path) as spliced:
            distributions.append(_describe(spliced, path.name, base))
    files = {"__main__.py": File(_MAIN.encode())}
    for module in sorted(Path(installer.__file__).parent.glob("*.py")):
        files[f"{_PACKAGE}/{module.name}"] = File(module.read_text("utf-8").encode())
    files[f"{_PACKAGE}/{distribution.PAYLOAD}"] = File(distribution.encode(distributions))
    with storage.locked_folder(folder):
        storage.write(target, archive.zip_files(files))
    return target


def _describe(spliced: zipfile.ZipFile, wheel_name: str, base: OfficialWheel) -> Distribution:
    """Return how a wheel differs from its base, going by the two `RECORD` files."""
    name, version = wheel_name.split("-")[:2]
    dist_info = f"{name}-{version}.dist-info"
    stock_rows = install.parse_record(base.read(f"{base.dist_info}/RECORD"))
    rows = install.parse_record(spliced.read(f"{dist_info}/RECORD"))
    files = {}
    for path in sorted(rows.keys() - {f"{dist_info}/RECORD"}):
        if path.startswith(f"{name}-{version}.data/"):  # No series changes these.
            continue
        member, original = spliced.getinfo(path), path.replace(dist_info, base.dist_info)
        has_changed = stock_rows.get(original) != rows[path]
        if has_changed or archive.is_executable(member) != base.is_executable(original):
            files[path] = archive.read_member(spliced, member)

    packaged = sorted(filter(install.is_packaged, stock_rows.keys() & base.members.keys()))
    removed = [path for path in packaged if path not in rows]
    sources = {
        path: stock_rows[path].hash
        for path in packaged
        if path != VERSION_MODULE and (_is_source(path) or path in files or path not in rows)
    }
    metadata = base.read(f"{base.dist_info}/METADATA").decode()
    return Distribution(
        name=install.normalize(name),
        version=version,
        version_stem=re.sub(r"(?<=\d)\.base\..*(?=g[0-9a-f]+$)", ".", version),
        stock=Stock(base.version, install.fingerprint(stock_rows), metadata, sources),
        version_module=VERSION_MODULE if VERSION_MODULE in files else None,
        removed=removed,
        files=files,
    )


def _is_source(path: str) -> bool:
    """Whether a file is the same in every build. What is generated or fetched may not be."""
    is_generated = path.endswith(("_pb2.py", "_pb2_grpc.py"))
    return path.endswith(".py") and not is_generated and not path.startswith(FETCHED_FOLDERS)
