"""The names of GPU architectures."""

import re


def arch_number(text: str) -> int | None:
    """90 for `sm_90`, `90` or `9.0`. The kernels use nothing that only sm_90a or sm_100f has."""
    found = re.fullmatch(r"(?:sm_?|compute_)?([0-9]{1,2})\.?([0-9])[af]?", text.lower())
    return None if found is None else int(found[1] + found[2])
