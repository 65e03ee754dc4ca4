"""From the text of a spec to checked ops. The only importer of lark."""

from normgen.frontend.source import read_spec
from normgen.frontend.spec import analyze, check, declares_functions, expand, parse_build, uses_others

__all__ = ["analyze", "check", "declares_functions", "expand", "parse_build", "read_spec", "uses_others"]
