"""Beside a Ray cluster: run what test_ray.py has planned, and write down what happened."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import ray
import requests
from ray import serve

import offline
from pages import code_block
from vllm_gemlite.host.ray_workers import check_bundles

URL = "http://127.0.0.1:8000"
DEPLOYMENT = "LLMServer:smol"


def chat(body):
    reply = requests.post(f"{URL}/v1/chat/completions", json=body, timeout=300)
    if not body.get("stream"):
        return {"status": reply.status_code, "parts": [reply.json()]}
    events = [line.removeprefix("data: ") for line in reply.text.splitlines()]
    return {"status": reply.status_code, "parts": [json.loads(e) for e in events if e[:1] == "{"]}


def wait_until_running():
    deadline = time.monotonic() + 900
    while time.monotonic() < deadline:
        application = serve.status().applications.get("llm")
        if application and application.status == "RUNNING":
            return application.deployments[DEPLOYMENT]
        assert not application or application.status != "DEPLOY_FAILED", application
        time.sleep(1)
    raise TimeoutError(serve.status())


# The replicas show that an actor can start an engine core in another process.
@ray.remote(num_cpus=0, runtime_env={"env_vars": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}})
class Generator:
    def generate(self, model, options):
        from vllm import LLM, SamplingParams

        llm = LLM(model, **offline.SMALL | options)
        params = SamplingParams(max_tokens=2, temperature=0)
        return [list(out.outputs[0].token_ids) for out in llm.stream("w5 w9", params)]


def on_two_workers(folder, model, adapter, cache_root):
    options = {"model": model, "tensor_parallel_size": 2}
    options |= {"distributed_executor_backend": "ray", "gemlite_autotune": "off"}
    # With the first, gemlite's plugin would replace vLLM's classes, and ours would see nothing.
    # With the second, vLLM lists the plugins that it finds.
    env = {"VLLM_GEMLITE_ENABLE": "1", "VLLM_LOGGING_LEVEL": "DEBUG"}
    # Each of these saves a process that would import vLLM again.
    env |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_CACHE_ROOT": cache_root}
    folder.mkdir()
    return offline.run(folder, options, adapter, env)


def sleep_and_wake():
    """Run the page's lines, and return which replicas are asleep: before, between and after."""
    replicas = serve.get_deployment_handle(DEPLOYMENT, "llm")
    asleep, names = [replicas.broadcast("is_sleeping").results()], {}
    for start in "from ray import serve", "replicas.broadcast":
        exec(code_block("guides/ray.md", start), names)
        asleep.append(replicas.broadcast("is_sleeping").results())
    return asleep


def refusals(other_vllm):
    """Return what the executor's check says of a plain worker, and of one with that on its path."""
    group = ray.util.placement_group([{"CPU": 1}])
    path = os.pathsep.join([other_vllm, os.environ["PYTHONPATH"]])
    for runtime_env in None, {"env_vars": {"PYTHONPATH": path}}:
        try:
            yield check_bundles([(group, 0)], runtime_env)
        except RuntimeError as error:
            yield str(error)


def main(folder, command):
    plan = json.loads((folder / "plan.json").read_text())
    seen = {}
    if "two workers" in plan:
        seen["two workers"] = on_two_workers(folder / "workers", *plan["two workers"])

    ray.init()
    subprocess.run(
        [sys.executable, "-m", "ray.serve.scripts", *command, "--non-blocking"], check=True
    )
    if "other vllm" in plan:
        seen["refusals"] = list(refusals(plan["other vllm"]))
    if "actor" in plan:
        actor = Generator.remote()
        seen["actor"] = ray.get(actor.generate.remote(*plan["actor"]))
        ray.kill(actor)
    seen["replicas"] = wait_until_running().replica_states["RUNNING"]
    seen["chats"] = {name: chat(body) for name, body in plan["chats"].items()}
    if "chats after sleep" in plan:
        seen["asleep"] = sleep_and_wake()
        seen["woken"] = [chat(plan["chats"]["system"]) for _ in range(plan["chats after sleep"])]
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
