"""One patchset, many wheels: for another vLLM, with fewer features, or on another base wheel."""
