"""A fork's GitHub workflows, which GitHub reads only at the root of the repository."""

import json
import re
from pathlib import Path

from vllm_fork import bundled, storage
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File, read_folder
from vllm_fork.patchset.fork import Fork

FOLDER = ".github"

_WORKFLOWS = "workflows/"
# Enterprise Server has no later version of these.
_ARTIFACT_ACTIONS = {
    "upload-artifact": "c24449f33cd45d4826c6702db7e49f7cdb9b551d # v3.2.1-node20",
    "download-artifact": "ad191675b41f6a5b46da9a048cb6893812da158b # v3.1.0-node20",
}
_PLAIN_PATH = re.compile(r"[\w./+@= -]+")


def files_for(
    fork: Fork, template: Fork | None = None, enterprise_server: bool = False
) -> dict[Path, File]:
    """Return the workflows and their scripts, by where they belong.

    A fork with a repository of its own gets any that `template` has, and otherwise the toolkit's.
    """
    source = bundled.GITHUB
    if template and not fork.subfolder:
        theirs = template.patchset.parent / FOLDER
        source = theirs if (theirs / _WORKFLOWS).is_dir() else source
    files = {}
    for name, file in read_folder(source).items():
        if enterprise_server and name.startswith(_WORKFLOWS):
            file = File(_for_enterprise_server(file.content.decode()).encode())
        if fork.subfolder and name.startswith(_WORKFLOWS):
            own_name = fork.qualify(name.removeprefix(_WORKFLOWS))
            text = _for_subfolder(file.content.decode(), fork, own_name)
            top = fork.root.parents[fork.subfolder.count("/")]
            files[top / FOLDER / _WORKFLOWS / own_name] = File(text.encode())
        else:
            files[fork.root / FOLDER / name] = file
    return files


def require_no_others(files: dict[Path, File], remedy: str) -> None:
    """Raise if writing these files would replace something else."""
    if others := list(map(str, differing(files))):
        raise ForkError(f"These differ from the toolkit's workflows:{itemize(others)}", remedy)


def differing(files: dict[Path, File]) -> list[Path]:
    """Return those that exist with other content."""
    return [path for path in _outdated(files) if path.exists()]


def write(files: dict[Path, File]) -> list[Path]:
    """Write those that are missing or differ, and return their paths."""
    paths = _outdated(files)
    for path in paths:
        storage.write(path, files[path].content)
    return paths


def _outdated(files: dict[Path, File]) -> list[Path]:
    def lines(path: Path) -> list[bytes] | None:  # A checkout may have changed the line ends.
        return path.read_bytes().splitlines() if path.is_file() else None

    return [path for path, file in files.items() if lines(path) != file.content.splitlines()]


def _for_enterprise_server(text: str) -> str:
    """Make a workflow name only the actions and permissions that Enterprise Server has."""
    for action, version in _ARTIFACT_ACTIONS.items():
        text = re.sub(rf"(?<=actions/{action}@).*", version, text)
    # Those cannot download by a pattern, but they merge the uploads that have one name.
    text = text.replace("name: gate-${{ strategy.job-index }}", "name: gate")
    text = re.sub(r"pattern: gate-\*\n *merge-multiple: true", "name: gate", text)

    # Attestations, and Pages, whose actions are built on the later artifacts.
    text = text.partition("\n  index:\n")[0]
    comment, inputs = r"(?:      #.*\n)?", r"(?:        .*\n)*"
    uses = r"        uses: actions/(?:attest-build-provenance|upload-pages-artifact)@.*\n"
    text = re.sub(rf"{comment}      - if: .*\n{uses}{inputs}", "", text)
    return re.sub(r"      (?:attestations|id-token): write.*\n", "", text)


def _for_subfolder(text: str, fork: Fork, file_name: str) -> str:
    """Make a workflow run in the fork's folder, and keep clear of the repository's others."""
    folder, qualifier = fork.subfolder, fork.qualify("")
    if not _PLAIN_PATH.fullmatch(folder):
        raise ForkError(
            f"A workflow cannot name the folder {folder}.",
            "Use letters, digits, spaces and . _ - + @ = in the fork's path.",
        )

    def quoted(value: str | list[str]) -> str:
        return json.dumps(value, ensure_ascii=False)

    watched = [folder.replace("+", r"\+") + "/**", f"{FOLDER}/{_WORKFLOWS}{file_name}"]
    defaults = f"defaults:\n  run:\n    working-directory: {quoted(folder)}\n\n"
    text = re.sub(r'(?m)^(name: |  group: |    tags: \[")', rf"\g<1>{qualifier}", text)
    text = re.sub(r"(?<=path: )dist/.*", lambda path: quoted(f"{folder}/{path[0]}"), text)
    for old, new in {
        "\n  pull_request:\n": f"\n  pull_request:\n    paths: {quoted(watched)}\n",
        "\njobs:\n": f"\n{defaults}jobs:\n",
        # A repository has one latest release and one Pages site.
        "--verify-tag": "--verify-tag --latest=false",
        "PUBLISH_INDEX == 'true'": f"PUBLISH_INDEX == '{folder}'",
    }.items():
        text = text.replace(old, new)
    return text
