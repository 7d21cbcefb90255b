"""Tuning results on disk. Each has its own file, replaced whole, so workers need no lock."""

import json
import logging
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from vllm_gemlite.gemm.device import Gpu

FORMAT = 1

Mode = Literal["off", "fast", "max"]
"""How much is measured to choose a config."""

logger = logging.getLogger(f"vllm.{__name__}")


class TuningCache:
    """The results for one GPU and one Triton. A name is `VERSION-OF-THE-KERNELS/PROBLEM`."""

    def __init__(self, root: Path, gpu: Gpu) -> None:
        import triton

        name = re.sub("[^a-z0-9]+", "-", f"{gpu.name.lower()} {gpu.sm_count}sm")
        self.folder = root / name / f"triton-{triton.__version__}"
        self._warned = False

    def load(self, name: str) -> object:
        """The saved config's fields, unchecked. None if the file is absent, damaged or newer."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            document = json.loads((self.folder / f"{name}.json").read_bytes())
            if document["format"] == FORMAT:
                return document["tile"]
        return None

    def save(self, name: str, fields: Mapping[str, object]) -> None:
        """Store a config's fields. A failure costs one warning."""
        path = self.folder / f"{name}.json"
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({"format": FORMAT, "tile": fields}) + "\n")
            os.replace(draft, path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            if not self._warned:
                logger.warning("Cannot save gemlite's tuning, so it will be repeated: %s", error)
            self._warned = True
