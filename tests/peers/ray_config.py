"""The page's `serve run`, with the shipped configuration changed to a test's model."""

import os

import yaml

from pages import ROOT, code_block


def serve_run(folder, model, options, replicas):
    *command, path = code_block("guides/ray.md", "serve run").split()
    config = yaml.safe_load((ROOT / path).read_text())
    (llm,) = config["applications"][0]["args"]["llm_configs"]
    llm["model_loading_config"]["model_source"] = str(model)
    llm["deployment_config"]["num_replicas"] = replicas
    llm["engine_kwargs"] |= options
    if "CPU_TESTBED_KERNELS" in os.environ:
        llm["accelerator_config"] = {"kind": "cpu"}
        # It still takes one of the GPUs that Ray believes in, and is placed as it would be there.
        llm["deployment_config"]["ray_actor_options"] = {"num_gpus": 1}
        del llm["engine_kwargs"]["enable_sleep_mode"]  # It is about GPU memory.
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    return [*command, folder / "serve.yaml"]
