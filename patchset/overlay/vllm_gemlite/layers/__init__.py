"""What we note about each of vLLM's layers as it is built and loaded, and checks of its weights."""
