"""Run a command against the wheel, on a GPU or on the CPU testbed."""
