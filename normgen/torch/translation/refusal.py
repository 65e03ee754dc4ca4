"""The error for code that no op can stand in for."""

from collections.abc import Callable

from normgen.errors import Error


class Untranslatable(Error):
    """Something is left to PyTorch. The message says why."""


Refuse = Callable[[str], Untranslatable]  # remembers a reason, in case the traced code catches the error
