"""Keep a patch series on top of vLLM and build a drop-in wheel from it."""
