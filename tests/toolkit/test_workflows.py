"""What actionlint and zizmor cannot know about the workflows."""

import re
import shlex
from pathlib import Path

import pytest

from vllm_fork.cli import cli

WORKFLOWS = sorted((Path(__file__).parents[2] / ".github/workflows").glob("*.yml"))
RUNS_UPSTREAMS_CODE = re.compile(r"vllm-fork (gate|run|nightly try)|--from-source|\.ci/run")


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda path: path.stem)
def test_its_commands_exist_and_upstreams_code_runs_without_a_write_token(workflow):
    text = workflow.read_text()
    commands = re.findall(r"(?m)(?:run:|&&|else) vllm-fork ([^&;\n]*)", text)
    assert commands
    for name, *arguments in map(shlex.split, commands):
        cli.commands[name].make_context(name, arguments)
    jobs = re.split(r"(?m)^  \w+:\n", text.partition("\njobs:\n")[2])
    exposed = [job for job in jobs if RUNS_UPSTREAMS_CODE.search(job)]
    assert exposed
    for job in exposed:
        assert "permissions:\n      contents: read\n    steps:" in job
        assert "persist-credentials: false" in job
        assert not re.search(r"github\.token|secrets\.", job)
