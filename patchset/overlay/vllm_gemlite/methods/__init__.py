"""Quantization methods for what stock vLLM refuses, or cannot do."""
