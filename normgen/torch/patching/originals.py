"""Finds the class behind a patched one, and changes a module's class."""

from typing import Any

ORIGINAL = "_unpatched"  # the attribute that a patched class has its original in
WRAPPER = "_patched_forward"  # and the one with the `forward` that it was given

# Takes a module and a class. An assignment to `__class__` would keep the module patched.
set_class = vars(object)["__class__"].__set__


def unpatched(kind: type) -> Any:
    return vars(kind).get(ORIGINAL, kind)


def is_patched(kind: type) -> bool:
    """Whether `patch` made this very class, and not only one of its bases."""
    return ORIGINAL in vars(kind)
