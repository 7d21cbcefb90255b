"""For the patch that decorates `FlexibleArgumentParser`, where today's gives it a base class."""

import argparse
import sys
from typing import Any

from vllm_gemlite.host.arguments import SharedArgvParser, note_origin


def sharing_argv(cls: type[argparse.ArgumentParser]) -> type[argparse.ArgumentParser]:
    """Put `SharedArgvParser` first among the bases of `cls`, and tell it whose flags it gets."""
    names = vars(sys.modules[cls.__module__])
    register = names["_register_action"]

    def _register_action(action: argparse.Action, *args: Any) -> None:
        note_origin(action)
        register(action, *args)

    names["_register_action"] = _register_action
    cls.__bases__ = (SharedArgvParser, *cls.__bases__)
    return cls
