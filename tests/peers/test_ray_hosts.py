"""Ray on two hosts: a split model, a host that is cut off, and a host with the wrong vLLM."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
import vllm
import yaml

import offline
from checkpoints import VOCABULARY, write_llama, write_parrot
from pages import ROOT, code_block
from peers import HERE
from ray_config import serve_run
from ray_hosts import ADDRESSES, TOOLS, cluster, install
from replies import Reply

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("CPU_TESTBED_KERNELS" not in os.environ, reason="needs the CPU testbed"),
]

STOCK = vllm.__version__.partition("+")[0]
SMALL = offline.SMALL | {"kv_cache_memory_bytes": 2**24}
OPTIONS = SMALL | {"gemlite_autotune": "off"}
DATA_PARALLEL = "--data-parallel-backend ray --data-parallel-size 2 --data-parallel-size-local 1"
STARTED = "Application startup complete"
SERVER, INGRESS = "LLMServer:smol", "OpenAiIngress"
LONGEST_WAIT = 120
"""The seconds within which the page says that a lost request fails."""


def build(folder, *options):
    command = [TOOLS / "vllm-fork", "build", "--out", folder, *options]
    return Path(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[0])


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    wheel = build(folder)
    assert wheel.name.split("-")[1] == vllm.__version__
    yield install(folder / "head", wheel), install(folder / "worker", wheel)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_llama(folder / "llama", None, torch.float16)
    # A16W4_INT4 calibrates on text, for which any tokenizer of the right size will do.
    for file in write_parrot(folder / "parrot", VOCABULARY).glob("tokenizer*"):
        shutil.copy(file, folder / "llama")
    return folder / "llama"


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return write_parrot(tmp_path_factory.mktemp("parrot"))


def vllm_serve(host, model, parallelism=None):
    """Start the page's command, or the same with other flags for its parallelism."""
    command = code_block("guides/ray.md", "vllm serve").replace("MODEL", str(model)).split()
    if parallelism is not None:
        command[command.index("--distributed-executor-backend") :] = parallelism.split()
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    return host.start(*command, *options, "--host=127.0.0.1", "--served-model-name=smol")


def start_clients(host, bodies):
    (host.folder / "bodies.json").write_text(json.dumps(bodies))
    files = host.folder / "bodies.json", host.folder / "stop"
    return host.start("python", HERE / "ray_clients.py", *files)


def outcomes(clients):
    return [json.loads(line) for line in clients.log.split("\n")[:-1]]


def logprobs_of(server, host):
    server.wait_until(lambda: STARTED in server.log)
    body = {"model": "smol", "prompt": offline.PROMPT, "stream": False, "temperature": 0}
    body |= {"max_tokens": 3, "ignore_eos": True, "echo": True, "logprobs": 0}
    (host.folder / "stop").touch()
    clients = start_clients(host, [body])
    assert clients.wait() == 0, clients.log
    (outcome,) = outcomes(clients)
    assert outcome["status"] == 200, outcome
    return torch.tensor(json.loads(outcome["text"])["choices"][0]["logprobs"]["token_logprobs"][1:])


@pytest.fixture(scope="module")
def on_one_host(installs, llama, tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("one"), *installs) as (head, _):
        logprobs = logprobs_of(vllm_serve(head, llama, ""), head)
    assert logprobs.std() > 1, "A flat distribution would hide a wrong split."
    return logprobs


@pytest.mark.parametrize(
    ("parallelism", "layers"),
    [
        (None, 4),
        ("--distributed-executor-backend ray --tensor-parallel-size 2", 8),
        (DATA_PARALLEL, 8),
    ],
    ids=["pipeline", "tensor", "data"],
)
def test_a_split_model_gives_the_logprobs_of_one_host(
    installs, llama, on_one_host, tmp_path, parallelism, layers
):
    with cluster(tmp_path, *installs) as (head, worker):
        server = vllm_serve(head, llama, parallelism)
        logprobs = logprobs_of(server, head)
    torch.testing.assert_close(logprobs, on_one_host, atol=0.02, rtol=0)
    assert re.search(rf"gemlite took {layers} of {layers} layers \({layers} uint4", server.log)
    assert re.search(rf"RayWorkerProc pid=\d+, ip={worker.address}", server.log)


def deployment(head, name=SERVER):
    """What the page's command says of a deployment's replicas."""
    status = yaml.safe_load(head.run(*code_block("guides/ray.md", "serve status").split()))
    application = status["applications"].get("llm", {"deployments": {}})
    return application["deployments"].get(name, {"replica_states": {}, "message": ""})


def running(head):
    return deployment(head)["replica_states"].get("RUNNING", 0)


def has_answered(host):
    logs = host.folder.glob("tmp/ray/session_2*/logs/serve/replica_llm_LLMServer*")
    return any("CALL completions OK" in log.read_text() for log in logs)


def reply_of(outcome):
    """Return the reply, or None if the request failed or its stream broke off."""
    if outcome["status"] != 200:
        return None
    if not outcome["stream"]:
        return Reply([json.loads(outcome["text"])])
    *events, last = outcome["text"].strip().split("\n\n")
    parts = [json.loads(event.removeprefix("data: ")) for event in events]
    if last != "data: [DONE]" or any("error" in part for part in parts):
        return None
    return Reply(parts)


def test_one_host_goes_on_answering_when_the_other_is_cut_off(installs, parrot, tmp_path):
    whole = {"model": "smol", "prompt": "w5 w9", "max_tokens": 4, "temperature": 0, "stream": False}
    streamed = whole | {"stream": True, "stream_options": {"include_usage": True}}
    with cluster(tmp_path, *installs, dashboard=True) as (head, worker):
        server = head.start(*serve_run(tmp_path, parrot, OPTIONS, 2))
        server.wait_until(lambda: server.log.count("Started vLLM engine") == 2)
        server.wait_until(lambda: running(head) == 2, pause=5)
        clients = start_clients(head, [whole, streamed] * 3)
        clients.wait_until(lambda: has_answered(head) and has_answered(worker))
        worker.cut_off()
        cut = time.time()
        clients.wait_until(lambda: running(head) == 1, pause=5)
        noticed = time.time()
        clients.wait_until(lambda: sum(o["start"] > noticed for o in outcomes(clients)) >= 12)
        (head.folder / "stop").touch()
        assert clients.wait() == 0, clients.log

    ended = outcomes(clients)
    assert max(outcome["end"] - outcome["start"] for outcome in ended) < LONGEST_WAIT
    failed = [outcome for outcome in ended if not reply_of(outcome)]
    assert failed, "No request was under way on the host that was cut off."
    assert all(outcome["end"] > cut and outcome["start"] < noticed for outcome in failed), failed
    for outcome in ended:
        reply = reply_of(outcome)
        if reply:
            text = "".join(choice["text"] for part in reply.parts for choice in part["choices"])
            assert text.split() == ["w9"] * 4
            timings = reply.check()
            took = 1000 * (outcome["end"] - outcome["start"])
            assert 0 < timings["prompt_ms"] + timings["predicted_ms"] < took


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    yield install(folder / "worker", f"vllm=={STOCK}"), STOCK
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variant")
    wheel = build(folder, "--without", "gemlite")
    yield install(folder / "worker", wheel), wheel.name.split("-")[1]
    shutil.rmtree(folder)


def refusal(version):
    return f"on 10.0.0.2 has vllm {version}. The driver has vllm {vllm.__version__}."


@pytest.mark.parametrize(
    ("other", "parallelism"),
    [("stock", None), ("variant", DATA_PARALLEL)],
    ids=["stock-executor", "variant-data-parallel"],
)
def test_a_worker_with_another_vllm_is_refused(
    installs, llama, tmp_path, request, other, parallelism
):
    environment, version = request.getfixturevalue(other)
    with cluster(tmp_path, installs[0], environment) as (head, _):
        server = vllm_serve(head, llama, parallelism)
        server.wait_until(lambda: refusal(version) in server.log or STARTED in server.log)
        assert STARTED not in server.log
        assert server.wait() != 0
    assert "gemlite took" not in server.log


def place_on_worker(file, part):
    """Change a configuration so that one part of the application is on the second host."""
    on_head, on_worker = ({f"node:{address}": 0.001} for address in ADDRESSES.values())
    config = yaml.safe_load(file.read_text())
    arguments = config["applications"][0]["args"]
    if part == "ingress":
        arguments["ingress_deployment_config"]["ray_actor_options"]["resources"] = on_worker
    places = {"replica": [on_worker], "second bundle": [on_head, on_worker], "ingress": [on_head]}
    bundles = [{"CPU": 1} | place for place in places[part]]
    arguments["llm_configs"][0]["placement_group_config"] = {"bundles": bundles}
    file.write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("other", "part"), [("stock", "replica"), ("stock", "second bundle"), ("variant", "ingress")]
)
def test_serve_refuses_a_host_with_another_vllm(installs, parrot, tmp_path, request, other, part):
    """It is given no option of ours, on which stock vLLM would fail anyway.

    Stock vLLM cannot even load the ingress, whose routes hold the wheel's request classes.
    """
    environment, version = request.getfixturevalue(other)
    command = serve_run(tmp_path, parrot, SMALL | {"quantization": None}, 1)
    place_on_worker(command[-1], part)
    with cluster(tmp_path, installs[0], environment, dashboard=True) as (head, _):

        def is_refused():
            status = deployment(head, INGRESS if part == "ingress" else SERVER)
            assert "RUNNING" not in status["replica_states"]
            return refusal(version) in status["message"]

        head.start(*command).wait_until(is_refused, pause=10)
