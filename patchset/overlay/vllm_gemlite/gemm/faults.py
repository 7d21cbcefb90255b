"""What to say of a kernel that does not compile or launch."""


def describe(error: Exception) -> str:
    """The cause alone. Triton's messages begin with a listing of the kernel's source."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
