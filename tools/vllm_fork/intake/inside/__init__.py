"""What runs in the interpreter of a script, where vllm-fork is not installed."""
