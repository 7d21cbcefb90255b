"""The installer's expected failure."""


class Refusal(Exception):
    """Nothing was changed, for a cause that the user can mend."""

    def __init__(self, cause: str, remedy: str, items: list[str] | None = None) -> None:
        shown = list(items or [])
        if len(shown) > 10:
            shown[10:] = [f"and {len(shown) - 10} more"]
        super().__init__("\n".join([cause, *(f"  {item}" for item in shown), remedy]))
