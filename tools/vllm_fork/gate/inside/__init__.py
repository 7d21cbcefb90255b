"""What runs in the wheel's environment. It imports nothing from the toolkit."""
