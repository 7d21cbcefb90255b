"""Cut work on a matrix into slices, so that float32 temporaries stay small beside the matrix."""

from collections.abc import Iterator

_SLICES = 32
_FEWEST_WEIGHTS = 2**13
MOST_WEIGHTS = 2**23


def weights_per_slice(total: int) -> int:
    """How many of a layer's `total` weights to work on at once."""
    return min(max(total // _SLICES, _FEWEST_WEIGHTS), MOST_WEIGHTS)


def spans(length: int, width: int, weights: int, multiple: int = 1) -> Iterator[slice]:
    """Cover `length` rows of `width` with slices of about `weights`, a `multiple` of rows each."""
    step = max(weights // (width * multiple), 1) * multiple
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
