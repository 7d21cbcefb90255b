"""Expected failures. The command line prints them as a cause and a remedy."""


class ForkError(Exception):
    """Bad input or a bad environment."""

    status = 2

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class CheckFailed(ForkError):
    """The question was understood, and the answer is no."""

    status = 1


def itemize(problems: list[str], limit: int = 10) -> str:
    """Return problems as an indented list, to follow a sentence that ends in a colon."""
    shown = problems[:limit]
    if len(problems) > limit:
        shown.append(f"and {len(problems) - limit} more")
    return "".join(f"\n  {problem}" for problem in shown)
