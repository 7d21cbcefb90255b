"""What an application needs to run vLLM in its own process."""
