"""For the patch that warns before `vllm serve` has chosen its frontend."""

from argparse import Namespace

from vllm_gemlite.timings import options


def warn_without_timings(args: Namespace) -> None:
    """Log why this server will send no `timings`, if that is so. `args` may be incomplete."""
    defaults = dict.fromkeys(
        ["headless", "grpc", "disable_log_stats", "enable_per_request_metrics"], False
    )
    args = Namespace(**defaults | vars(args))
    if args.headless:
        return
    if args.grpc:
        options.warn_no_timings_over_grpc(args)
    else:
        options.warn_if_no_timings(args)
