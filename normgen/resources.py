"""Finds the grammar, the templates and the library's functions, in a wheel or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

GRAMMAR = _ROOT / "grammar"
TEMPLATES = _ROOT / "templates"
STD_FUNCTIONS = _PACKAGE / "std" / "functions.norm"
