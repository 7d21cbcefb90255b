"""The testbed runs the three newest releases. `make test-long` runs this file by name."""

import pytest

from vllm_fork.sync import releases

GENERATE = """
from vllm import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=64, dtype="float32")
sampling = SamplingParams(max_tokens=3, temperature=0.1, top_k=2, top_p=0.5, seed=0)
print("text:", llm.generate("1, 2, 3, 4,", sampling)[0].outputs[0].text)
"""


@pytest.mark.parametrize("release", releases.fetch_versions("vllm")[-3:], ids=str)
def test_the_official_wheel_generates(release, toolkit, tmp_path):
    toolkit("init", "--empty", "--version", release, tmp_path / "fork")
    output = toolkit("run", "--stock", "--", "python", "-c", GENERATE, root=tmp_path / "fork")
    assert "text:  5," in output
