"""Image sizes, (width, height), for the modules that do not import torch."""

Size = tuple[int, int]


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Allows for the rounding of the smaller size by one pixel."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def scale_to_long_side(size: Size, long_side: int) -> Size:
    scale = long_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def limit_long_side(size: Size, max_long_side: int) -> Size:
    """Like `scale_to_long_side`, but never enlarges."""
    return scale_to_long_side(size, min(max_long_side, max(size)))
