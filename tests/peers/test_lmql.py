"""The real lmql package on both backends, against a plain Transformers reference."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import proxies
from matrix import long
from pages import ROOT, code_block
from server import SMOL, free_port

if sys.version_info >= (3, 14):
    pytest.skip("LMQL cannot run on this Python", allow_module_level=True)

sys.path.insert(0, str(Path(os.environ["PEERS"], "lmql")))
import lmql
from lmql.models.lmtp.backends.lmtp_model import LMTPModel, LMTPModelResult

import lmql_vllm

QUERIES = {
    "set": 'argmax "The sky is[A]" where A in set([" green", " blue", " a cat"])',
    "int": 'argmax "A week has this many days:[A]" where INT(A) and len(TOKENS(A)) < 4',
    "regex": 'argmax "The code of Oslo airport is [A]" where REGEX(A, r"[A-Z]{3}")',
    "len": 'argmax "Once upon a time[A]" where len(A) < 10',
    "stops": 'argmax "The capital of France is[A]" where STOPS_AT(A, ".") and len(TOKENS(A)) < 9',
    "beam": 'beam(n=3) "My favourite food is[A]" where len(TOKENS(A)) < 4',
    "distribution": (
        'argmax "I loved the[B]. It was[A]" where len(TOKENS(B)) < 2 '
        'distribution A in [" good", " not good"]'
    ),
}


class Reference(LMTPModel):
    """Greedy, one sequence at a time, with no cache. LMQL's own needs Transformers 4."""

    eos_token_id = 2

    def __init__(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    @torch.no_grad()
    def score(self, input_ids, attention_mask):
        ids = torch.tensor(input_ids)
        logprobs = self.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return np.array([[0.0, *logprobs.flatten()]])

    @torch.no_grad()
    def generate(self, input_ids, max_new_tokens, bias_tensor, streamer, **_):
        for step in range(max_new_tokens):
            logits = self.model(torch.tensor(input_ids)).logits[:, -1]
            logits += torch.tensor(self.make_bias_tensor(bias_tensor, logits.shape[1]))
            scores = [logits.log_softmax(-1).numpy()]
            input_ids = np.column_stack([input_ids, logits.argmax(-1)])
            if step == max_new_tokens - 1 or input_ids[0, -1] == self.eos_token_id:
                return LMTPModelResult(input_ids, scores)
            streamer(input_ids, scores)
        raise AssertionError("No tokens were asked for.")


@pytest.fixture
def server(smol_server):
    return smol_server


@pytest.fixture(scope="module")
def reference():
    backend = Reference()
    LMTPModel.registry["reference"] = lambda **_: backend
    return lmql.model("reference", tokenizer=SMOL, inprocess=True, async_transport=True)


@pytest.fixture(scope="module")
def expected(reference):
    return functools.cache(lambda name: answers(QUERIES[name], reference))


@pytest.fixture(scope="module", params=["server", "in-process"])
def model(request):
    if request.param == "server":
        return lmql_vllm.model(SMOL, url=request.getfixturevalue("smol_server").url)
    llm = request.getfixturevalue("application").llm

    def share_the_engine(model, **options):
        """It has to have been started with just what the backend asks for."""
        asked = options | {"model": model}
        needed = ["model", "tokenizer", "logprobs_mode", "max_logprobs", "max_model_len"]
        assert asked == {name: getattr(llm.model_config, name) for name in needed}
        return llm

    with mock.patch("lmql_vllm.local.LLM", share_the_engine):
        return lmql_vllm.model(SMOL, max_model_len=4096)


def answers(query, model):
    decoder, _, rest = query.partition(' "')
    results = lmql.run_sync(f'{decoder}(chunksize=2) "{rest}'.replace(")(", ", "), model=model)
    return [result.variables for result in (results if isinstance(results, list) else [results])]


@pytest.mark.parametrize(
    "name", [name if name in ("set", "distribution") else long(name) for name in QUERIES]
)
def test_a_query_gives_the_references_results(model, expected, name):
    results = answers(QUERIES[name], model)
    assert [result["A"] for result in results] == [result["A"] for result in expected(name)]
    assert len(results) == (3 if name == "beam" else 1)
    assert results[0]["A"] != ""
    if name == "distribution":
        probabilities = dict(expected(name)[0]["P(A)"])
        assert dict(results[0]["P(A)"]) == pytest.approx(probabilities, abs=1e-3)


def test_scores_are_the_references(model, reference):
    prompt, endings = "The capital of France is", [" Paris", " a small town in Peru"]
    scores = model.score_sync(prompt, endings)
    assert scores.argmax() == " Paris"
    assert scores.scores() == pytest.approx(
        reference.score_sync(prompt, endings).scores(), abs=1e-2
    )


def test_the_pages_example_runs(server, capsys):
    example = code_block("guides/clients.md", "import lmql")
    exec(example.replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.splitlines()[-1].strip() == "blue"


@pytest.mark.long
def test_the_pages_install_is_enough_in_an_environment_without_vllm(server, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    install = code_block("guides/clients.md", "pip install")
    subprocess.run(install, shell=True, cwd=ROOT, env=env, check=True)
    assert not list(tmp_path.glob("lib/*/site-packages/vllm"))
    example = code_block("guides/clients.md", "import lmql")
    command = ["python", "-c", example.replace("http://127.0.0.1:8000", server.url)]
    assert subprocess.check_output(command, env=env, text=True).split()[-1] == "blue"


def test_the_url_may_be_llama_swaps(server, expected):
    with proxies.llama_swap(server) as url:
        for address in url, f"{url}/upstream/smol":
            (result,) = answers(QUERIES["set"], lmql_vllm.model("smol", url=address))
            assert result["A"] == expected("set")[0]["A"]


@pytest.mark.parametrize(("listing", "message"), proxies.OTHER_LISTINGS)
def test_a_server_that_is_not_vllm_is_named(listing, message):
    with proxies.listing_only(listing) as url, pytest.raises(lmql_vllm.BackendError, match=message):
        lmql_vllm.model("smol", url=url)


def test_mistakes_are_named(server):
    with pytest.raises(lmql_vllm.BackendError, match=r"No answer from vLLM at http://127\.0\.0\.1"):
        lmql_vllm.model(SMOL, url=f"http://127.0.0.1:{free_port()}")
    with pytest.raises(lmql_vllm.BackendError, match=f"no model 'smoll'. It has: smol, {SMOL}"):
        lmql_vllm.model("smoll", url=server.url)
    # GPT-2's end token lies beyond this model's vocabulary.
    mismatched = lmql_vllm.model(SMOL, url=server.url, tokenizer="openai-community/gpt2")
    with pytest.raises(Exception, match=r"answered 400.*out.of.vocab"):
        answers(QUERIES["set"], mismatched)
