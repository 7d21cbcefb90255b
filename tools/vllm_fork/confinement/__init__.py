"""Have the kernel keep other people's code from changing the user's files."""
