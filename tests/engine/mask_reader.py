"""A custom logits processor that reports the masks it sees, where a request asks it to."""

import json
from pathlib import Path

from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class MaskReader(LogitsProcessor):
    @classmethod
    def validate_params(cls, params):
        _report(params, "frontend.json")

    def add_request(self, req_idx, params):
        _report(params, "worker.json")
        return False

    def apply(self, logits, ctx):
        return logits


def _report(params, name):
    folder = (params.extra_args or {}).get("report_to")
    if folder:
        masks = {"allowed_token_ids": params.allowed_token_ids, "logit_bias": params.logit_bias}
        Path(folder, name).write_text(json.dumps(masks))
