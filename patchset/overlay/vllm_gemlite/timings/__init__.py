"""llama.cpp's `timings` object, on the replies of vLLM's server."""
