"""`vllm serve --linear-backend gemlite` on each checkpoint format, against Transformers."""

import re
from pathlib import Path

import psutil
import pytest
import torch

from checkpoints import VOCABULARY, write_llama
from server import SMOL, serve

# Prompts of these lengths reach GEMM_SPLITK and GEMM. Generating reaches GEMV_REVSPLITK.
PROMPT_LENGTHS = (16, 70)
KERNELS = {"gemm_splitK_INT_kernel", "gemm_INT_kernel", "gemv_INT_revsplitK_kernel"}
TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.12}
CHECKPOINTS = {
    "gptq": ("gptq", 64, torch.float16, True),
    "awq": ("awq", 32, torch.float16, False),
    "compressed-tensors": ("compressed-tensors", 64, torch.bfloat16, True),
}


@pytest.fixture(scope="module", params=CHECKPOINTS.values(), ids=CHECKPOINTS)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemlite")
    reference = write_llama(folder / "model", *request.param)
    options = ["--linear-backend", "gemlite", "--tokenizer", SMOL, "--max-num-seqs", "4"]
    with serve(folder, folder / "model", *options) as server, server.client as client:
        replies = [
            client.completions.create(
                model=server.model,
                prompt=torch.randint(3, VOCABULARY, (length,)).tolist(),
                max_tokens=4,
                temperature=0,
                logprobs=0,
                echo=True,
                extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True},
            )
            for length in PROMPT_LENGTHS
        ]
        yield server, reference, replies, TOLERANCE[request.param[2]]


def test_logprobs_agree_with_transformers_on_the_dequantized_weights(served):
    _, reference, replies, tolerance = served
    for length, reply in zip(PROMPT_LENGTHS, replies, strict=True):
        reported = reply.choices[0].logprobs
        tokens = torch.tensor([int(token.removeprefix("token_id:")) for token in reported.tokens])
        assert len(tokens) == length + 4
        expected = (
            reference(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        )
        actual = torch.tensor(reported.token_logprobs[1:])
        assert expected.std() > 1, "A flat distribution would hide a wrong kernel."
        torch.testing.assert_close(actual, expected[:, 0], atol=tolerance, rtol=0)


def test_gemlites_kernels_ran_in_a_spawned_worker_only(served, testbed):
    server = served[0]
    launches = re.findall(r"process (\d+) is interpreting (\S+)\.(\w+)", server.log)
    assert {kernel for _, _, kernel in launches} == KERNELS
    assert all(module.startswith("vllm_gemlite._vendor.gemlite.") for _, module, _ in launches)

    (worker,) = {psutil.Process(int(process)) for process, _, _ in launches}
    parent = psutil.Process(server.process.pid)
    assert worker in parent.children(recursive=True)
    assert re.findall(r"pid=(\d+).*Using gemlite", server.log) == [str(worker.pid)]
    # A forked child shares the address of its parent's stack. A spawned one has its own.
    assert stack_address(worker) != stack_address(worker.parent())


def stack_address(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[25]
