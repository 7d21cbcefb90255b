"""A fork whose miniature upstream has tests. The real gate runs them, on a stand-in for a GPU."""

import json
import sys
import sysconfig
import textwrap
from pathlib import Path

from sandbox import write

TESTS = {
    "tests/__init__.py": "",
    "tests/test_engine.py": """
        import pytest
        from vllm import engine

        @pytest.mark.parametrize("n", [1, 2, 3])
        def test_line(n):
            assert getattr(engine, f"line_{n}") == n
    """,
}


class GatedFork:
    def __init__(self, sandbox, notes):
        self.sandbox = sandbox
        self.notes = notes  # A lasting folder to which the gate's tests can write.
        sandbox.pretend_to_have_a_gpu()
        sandbox.env["PYTHONPATH"] = sysconfig.get_path("purelib")  # For pytest, with no index.
        self.settings()

    def __getattr__(self, name):
        return getattr(self.sandbox, name)

    def upstream(self, version, files=None):
        files = {path: textwrap.dedent(text) for path, text in (TESTS | (files or {})).items()}
        self.release(version, files, requires="")
        return files

    def start_on(self, files=None):
        self.commit("Release", self.upstream("1.1.0", files), cwd=self.source())
        self.run("rebase")

    def settings(self, tables="", **values):
        defaults = {"format": 1, "minimum": 1, "retries": 0, "standing": ["tests/test_engine.py"]}
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in (defaults | values).items())
        write(self.patchset, {"gate.toml": "".join(lines) + tables})

    def gate(self, *args, status=0):
        """The verdict, with each notable test's standing by its name."""
        verdict = self.report("gate", *args, status=status)
        assert verdict["passed"] == (status == 0)
        verdict["by_name"] = {t["test"].rpartition("::")[2]: t for t in verdict["tests"]}
        verdict["standings"] = {name: t["standing"] for name, t in verdict["by_name"].items()}
        return verdict

    def save(self):
        self.git("add", "--all", cwd=self.root)
        self.git("commit", "-qm", "The fork", "--allow-empty", cwd=self.root)

    def stand_in_for_gh(self):
        script = Path(__file__).with_name("gh.py").read_text()
        self.install_program("gh", f"#!{sys.executable}\n{script}")
        self.env["GH_STATE"] = str(self.folder / "github.json")
        self.set_github({"pr": [], "issue": [], "releases": [], "labels": [], "writes": []})

    @property
    def github(self):
        return json.loads(Path(self.env["GH_STATE"]).read_text())

    def set_github(self, state):
        Path(self.env["GH_STATE"]).write_text(json.dumps(state))
