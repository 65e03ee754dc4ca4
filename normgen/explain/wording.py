"""Sizes, times and names as `explain` shows them."""

from normgen.ir.program import Role, Tensor


def in_bytes(count: float) -> str:
    return _rounded(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def in_time(microseconds: float) -> str:
    return _rounded(microseconds, ("us", "ms", "s"))


def _rounded(number: float, units: tuple[str, ...]) -> str:
    """With three digits, as in `537 MB`. Each unit is a thousand of the one before."""
    rounded = float(f"{number:.3g}")
    power = min((len(str(int(rounded))) - 1) // 3, len(units) - 1)
    return f"{rounded / 1000**power:g} {units[power]}"


def tensor_name(tensor: Tensor) -> str:
    if tensor.role is Role.GRADIENT:
        return f"the gradient of `{tensor.owner}`"
    if tensor.role is Role.SAVED:
        return "a saved value"
    return f"`{tensor.owner or tensor.name}`"
