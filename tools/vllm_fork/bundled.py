"""The parts of the repository that travel inside the installed toolkit."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# An editable install has no copy, and uses the checkout itself.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parents[1]

GITHUB = _ROOT / ".github"
PATCHSET = _ROOT / "patchset"
REBASE_SCRIPT = _ROOT / "tools" / "rebase.py"
TESTBED = _ROOT / "tools" / "vllm_cpu_testbed"
