"""Read the anchor-and-replace patches of Sandermage/genesis-vllm-patches, without running them."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from vllm_fork.git import Repository

FOLDER = "sndr/engines/vllm/patches"


@dataclass(frozen=True)
class AnchorPatch:
    name: str
    path: str
    replacements: list[tuple[str, str]]

    def apply(self, text: str) -> str | None:
        """Return the edited text. None unless each anchor is there once and the result parses."""
        for anchor, replacement in self.replacements:
            if not anchor or text.count(anchor) != 1:
                return None
            text = text.replace(anchor, replacement)
        try:
            ast.parse(text)
        except SyntaxError:
            return None
        return text


def read_all(clone: Repository, commit: str) -> Iterator[AnchorPatch]:
    """Yield a patch for each function that edits one file with constant strings."""
    for path in clone.text("ls-tree", "-r", "--name-only", commit, FOLDER).splitlines():
        if not path.endswith(".py"):
            continue
        module, constants = ast.parse(clone.read(commit, path) or b""), dict[str, str]()
        for statement in module.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name), *_], value=value):
                    if (text := _string(value, constants)) is not None:
                        constants[name] = text
        for statement in module.body:
            if isinstance(statement, ast.FunctionDef):
                name = f"{PurePosixPath(path).stem}.{statement.name}"
                yield from _of_function(name, statement, constants)


def _of_function(
    name: str, function: ast.FunctionDef, constants: Mapping[str, str]
) -> Iterator[AnchorPatch]:
    targets, replacements = set(), []
    for node in ast.walk(function):
        match node:
            case ast.Call(func=ast.Name(id="resolve_vllm_file"), args=[target, *_]):
                targets.add(_string(target, constants))
            case ast.Call(func=ast.Name(id="TextPatch"), keywords=keywords):
                given = {keyword.arg: _string(keyword.value, constants) for keyword in keywords}
                anchor, replacement = given.get("anchor"), given.get("replacement")
                if anchor is None or replacement is None:
                    return
                replacements.append((anchor, replacement))
    if replacements and len(targets) == 1 and (path := targets.pop()):
        yield AnchorPatch(name, f"vllm/{path}", replacements)


def _string(node: ast.expr, constants: Mapping[str, str]) -> str | None:
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id=name):
            return constants.get(name)
        case ast.BinOp(op=ast.Add()):
            left, right = _string(node.left, constants), _string(node.right, constants)
            return None if left is None or right is None else left + right
    return None
