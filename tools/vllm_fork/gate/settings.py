"""`gate.toml`: which tests the gate runs, and what it expects of them."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from vllm_fork.errors import ForkError
from vllm_fork.patchset import toml_schema
from vllm_fork.patchset.fork import GATE

FORMAT = 1

_PATH = (r"(?!.*\.\.)\w[\w./*-]*", "a relative path, in which * may stand for any text")
_TEST = (r"\w[^\n]*", "a test's id, or the start of it")
_MODEL = (r"\w[\w.-]*(/\w[\w.-]*)?", "the name of a model on Hugging Face")
_REASON = (r"(?s)\s*\S.*", "a reason")
_COMMAND = (r"(?s)\s*\S.*", "a shell command")
_REQUIREMENT = (r"\w.*", "a requirement")


@dataclass(frozen=True)
class GateSettings:
    digest: str
    minimum: int
    retries: int
    own_retries: int
    timeout: int
    related: int
    requirements: tuple[str, ...]
    models: tuple[str, ...]
    stand_ins: dict[str, str]
    standing: tuple[str, ...]
    gpu: tuple[str, ...]
    own: tuple[str, ...]
    excluded: dict[str, str]
    long: dict[str, str]
    """The tests that `--short` leaves out."""
    differences: dict[str, str]
    type_check: str | None
    """A shell command, which the nightly runs beside the gate."""


def load(patchset: Path) -> GateSettings:
    """Read and check the patchset's `gate.toml`."""
    if not (patchset / GATE).is_file():
        raise ForkError(
            f"patchset/{GATE} is missing, so the gate does not know what to run.",
            "Restore it, or copy it from a fork that `vllm-fork init` starts.",
        )
    return parse((patchset / GATE).read_bytes())


def parse(raw: bytes) -> GateSettings:
    """Read and check the bytes of a `gate.toml`."""
    with toml_schema.read(raw, f"patchset/{GATE}", FORMAT) as top:
        retries = top.number("retries", 2, least=0)
        return GateSettings(
            digest=sha256(raw).hexdigest(),
            minimum=top.number("minimum"),
            retries=retries,
            own_retries=top.number("own_retries", retries, least=0),
            timeout=top.number("timeout", 600),
            related=top.number("related", 3, least=0),
            requirements=top.texts("requirements", _REQUIREMENT),
            models=top.texts("models", _MODEL),
            stand_ins=top.mapping("stand-ins", _MODEL, _MODEL),
            standing=top.texts("standing", _PATH),
            gpu=top.texts("gpu", _PATH),
            own=top.texts("own", _PATH),
            excluded=top.mapping("excluded", _TEST, _REASON),
            long=top.mapping("long", _TEST, _REASON),
            differences=top.mapping("differences", _TEST, _REASON),
            type_check=top.text("type_check", _COMMAND, required=False),
        )


def covers(entry: str, test: str) -> bool:
    """Return whether an entry names this test, or its function, class, file or folder."""
    return test == entry or test.startswith((f"{entry}[", f"{entry}::", entry.rstrip("/") + "/"))
