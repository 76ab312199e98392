"""Lengths of time, as people read them."""

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def duration(seconds: float | None) -> str:
    """In its two largest units, such as `3 h 20 min`."""
    if seconds is None:
        return "?"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    whole = round(seconds)
    place = next(index for index, (_, size) in enumerate(_UNITS) if whole >= size)
    (large, large_size), (small, small_size) = _UNITS[place : place + 2]
    return f"{whole // large_size} {large} {whole % large_size // small_size} {small}"
