"""For the patch that decorates `FlexibleArgumentParser`, where today's gives it a base class."""

import argparse

from vllm_gemlite.host.arguments import SharedArgvParser


def sharing_argv(cls: type[argparse.ArgumentParser]) -> type[argparse.ArgumentParser]:
    """Put `SharedArgvParser` first among the bases of `cls`."""
    cls.__bases__ = (SharedArgvParser, *cls.__bases__)
    return cls
