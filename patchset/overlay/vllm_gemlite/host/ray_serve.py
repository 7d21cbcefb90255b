"""Ray Serve's OpenAI application, with replicas that refuse to start on another vLLM.

A replica is the driver of its own engine, so the engine's check cannot tell that its host is the
odd one. The version to match is that of the process which builds the application.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm_gemlite.host import ray_workers
from vllm_gemlite.host.ray_workers import (
    address_and_version,
    check_bundles,
    installed_version,
    require_version,
)

if TYPE_CHECKING:
    from ray.serve import Application  # type: ignore[import-not-found]


def build_openai_app(arguments: Mapping[str, object]) -> Application:
    """Build what `ray.serve.llm.build_openai_app` does, from the same arguments."""
    import ray  # type: ignore[import-not-found]
    from ray.serve import llm
    from ray.serve.llm.deployment import LLMServer  # type: ignore[import-not-found]

    ray.cloudpickle.register_pickle_by_value(ray_workers)
    version = installed_version()
    settings = llm.LLMServingArgs.model_validate(arguments)
    for config in settings.llm_configs:
        config.server_cls = _checked_server(config.server_cls or LLMServer, version)
    ingress = settings.ingress_cls_config
    ingress.ingress_cls = _checked_ingress(ingress.ingress_cls, version)
    return llm.build_openai_app(settings)


# Ray sends a class that is defined in a function by value, so a host with stock vLLM can load it.
# Serve names a deployment after its class.


def _checked_server(base: type, version: str | None) -> type:
    class Server(base):  # type: ignore[misc]
        async def start(self) -> None:
            import ray

            require_version(version, [address_and_version()])
            # Ray runs vLLM on a replica's other hosts even before there is an engine.
            group = ray.util.get_current_placement_group()
            if group is not None:
                check_bundles([(group, index) for index in range(1, group.bundle_count)], None)
            await super().start()

    Server.__name__ = base.__name__
    return Server


def _checked_ingress(base: type, version: str | None) -> type:
    """Return `base` with the check. It reads requests and writes replies with vLLM's classes."""

    class Ingress(base):  # type: ignore[misc]
        def __init__(self, *args: object, **kwargs: object) -> None:
            require_version(version, [address_and_version()])
            super().__init__(*args, **kwargs)

    Ingress.__name__ = base.__name__
    return Ingress
