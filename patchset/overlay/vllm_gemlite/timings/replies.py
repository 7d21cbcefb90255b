"""Put `timings` into replies that are still pydantic models."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from pydantic import BaseModel, create_model

from vllm_gemlite.timings.timer import Timer, Timings

if TYPE_CHECKING:
    from vllm.entrypoints.serve.engine.protocol import UsageInfo
    from vllm.outputs import RequestOutput

Reply = TypeVar("Reply", bound=BaseModel)


def with_timings(reply: Reply, timings: Timings | None) -> Reply:
    """Return the reply with `timings`: itself if its model takes extra fields, or else a copy.

    vLLM's models do not declare the field, so that it is never sent as null.
    """
    if timings is None:
        return reply
    if reply.model_extra is None:
        model, given = _timed_model(type(reply)), reply.model_fields_set | {"timings"}
        return cast("Reply", model.model_construct(given, **dict(reply), timings=timings))
    reply.model_extra["timings"] = timings
    return reply


def with_timings_of(
    reply: Reply, outputs: Sequence[RequestOutput], usage: UsageInfo | None
) -> Reply:
    """Return the reply with the `timings` of the last output of each of its prompts."""
    timer = Timer(len(outputs))
    for prompt, output in enumerate(outputs):
        timer.observe(output, prompt)
    return with_timings(reply, timer.final(usage))


def timings_in(reply: BaseModel) -> Timings | None:
    """Return what `with_timings` put into a reply that takes extra fields."""
    return (reply.model_extra or {}).get("timings")


@functools.cache
def _timed_model(model: type[BaseModel]) -> type[BaseModel]:
    return create_model(model.__name__, __base__=model, timings=(Timings, ...))
