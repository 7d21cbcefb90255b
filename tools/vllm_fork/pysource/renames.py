"""Find the new name of a class or function that upstream renamed.

The evidence is upstream's own callers: lines that differ in nothing but that name.
"""

import difflib
import re
from collections.abc import Iterator
from functools import lru_cache

from vllm_fork.pysource import modules, symbols
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.text import decode

_NO_CALLER = r"\s*(#|from |import |(class|def|async def) {0}\b|{0} *[:=]|\W*{0}\W*$)"
"""A comment, an import, the definition itself, or the name alone in a list."""


@lru_cache(maxsize=64)
def find(old: Modules, new: Modules, symbol: Symbol) -> Symbol | None:
    """Return the definition that has taken the place of a top-level one, if there is no doubt.

    The old name must be gone and the new one new, and every changed caller must agree.
    """
    (name,) = symbol.name
    repository, folder = old.repository, modules.top_folder(old.path(symbol.module))

    def definers(tree: Modules, word: str) -> list[str]:
        return modules.definers(repository, tree.tree, word, folder)

    if len(definers(old, name)) != 1 or definers(new, name):
        return None
    candidates: set[str] = set()
    for path in modules.mentioners(repository, old.tree, [name], folder):
        before, after = (decode(repository.read(tree.tree, path) or b"") for tree in (old, new))
        candidates.update(_replacements(name, before.splitlines(), after.splitlines()))
    if len(candidates) != 1:
        return None
    (new_name,) = candidates
    homes = definers(new, new_name)
    if len(homes) != 1 or definers(old, new_name):
        return None
    return symbols.resolve(new, Symbol(modules.name_of_file(homes[0]), (new_name,)))


def _replacements(name: str, before: list[str], after: list[str]) -> Iterator[str]:
    """Yield each word that stands where `name` stood, in a line that is otherwise the same."""
    word = re.compile(rf"\b{name}\b")
    no_caller = re.compile(_NO_CALLER.format(name))
    matcher = difflib.SequenceMatcher(None, before, after)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        for old_line in before[old_start:old_end]:
            if word.search(old_line) and not no_caller.match(old_line):
                pattern = r"(\w+)".join(map(re.escape, word.split(old_line.strip())))
                for new_line in after[new_start:new_end]:
                    if match := re.fullmatch(pattern, new_line.strip()):
                        yield from match.groups()
