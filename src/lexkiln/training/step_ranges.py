"""Lists of steps and ranges of steps, as users type them: `120-130,200`."""

import re
from collections.abc import Sequence

from lexkiln.errors import UserError

_STEP_RANGE = re.compile(r"(\d+)(?:\s*(?:-|–|:|\.\.)\s*(\d+))?")


def parse_step_ranges(text: str | None, option_name: str) -> tuple[tuple[int, int], ...]:
    """Return the sorted, inclusive ranges in `text`, which is the value of the flag or key `option_name`."""
    ranges = []
    for item in filter(None, map(str.strip, (text or "").split(","))):
        match = _STEP_RANGE.fullmatch(item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"{option_name} takes steps and ascending ranges, as in 120-130,200; got {item!r}")
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return tuple(sorted(ranges))


def format_step_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
