"""Each place where vLLM reads a layer's `weight` is in the overlay's table, or is known to be safe.

A rebase that adds one fails here. Read the new code, and add it to `layers/direct_reads.py` if it
could meet a layer of ours, or else to `direct_reads.toml`.
"""

import ast
import re
import tomllib
from pathlib import Path

import pytest
import vllm

from vllm_gemlite.layers.direct_reads import EXPERT_READERS, READERS, within

ROOT = Path(vllm.__file__).parent
REVIEWED = tomllib.loads(Path(__file__).with_name("direct_reads.toml").read_text())
# Other quantization methods and kernels, other hardware, and --monokernel, which is refused.
ELSEWHERE = re.compile(
    r"\.(quantization|kernels\.linear|third_party|amd|xpu|cpu|specialized_decode)\.|rocm|_aiter"
    r"|^vllm\.(benchmarks|config)\."
)
NO_MATRIX = re.compile("norm|Norm|_ln|ln_|embed|conv|emb$|wte|wpe")


def holders(source):
    """The last name of each `x` in `x.weight` and `getattr(x, "weight")`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(holder, "weight") | ast.Call(
                ast.Name("getattr" | "hasattr"), [holder, ast.Constant("weight"), *_]
            ):
                name = re.sub(r"\[.*?\]", "", ast.unparse(holder)).rpartition(".")[2]
                if name != "self" and not NO_MATRIX.search(name):
                    yield name


@pytest.fixture(scope="module")
def modules():
    found = {}
    for path in ROOT.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        found[name] = "" if ELSEWHERE.search(name) else path.read_text()
    return found


def test_the_search_finds_each_spelling():
    source = "self.a[0].weight; f(x.b.weight.T); getattr(c, 'weight', None); self.norm.weight"
    assert sorted(holders(source)) == ["a", "b", "c"]


def test_every_read_is_in_the_table_or_reviewed(modules):
    reads = {
        (module, name)
        for module, source in modules.items()
        if re.search(r'(?<!self)\.weight\b(?!")|attr\(.*"weight"', source)
        for name in holders(source)
    }
    unlisted = {
        (module, name)
        for module, name in reads
        if not any(within(module, key) and name in names.split() for key, names in READERS.items())
    }
    reviewed = {
        (f"vllm.{module}", name)
        for verdict in REVIEWED.values()
        for module, names in verdict.items()
        for name in names.split()
    }
    assert sorted(unlisted - reviewed) == []


def test_the_tables_name_what_vllm_has(modules):
    for package, names in (READERS | dict.fromkeys(EXPERT_READERS, "experts")).items():
        source = "".join(text for module, text in modules.items() if within(module, package))
        for name in names.split():
            assert f".{name}" in source, (package, name)
