"""gemlite's part in an engine's start: the configuration, each layer, and the warm-up."""
