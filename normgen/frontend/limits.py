"""Bounds on a spec, far above real use. docs/language.md states them."""

MAX_FILE_SIZE = 1 << 20  # bytes of a file, characters of a string, and of a spec with all that it uses
MAX_TOKENS = 10_000  # in one declaration, with its calls expanded
MAX_EXPANSION = 200_000  # tokens that all the calls of a spec expand to
MAX_CALL_DEPTH = 50
MAX_USED_FILES = 100
MAX_TOKEN_LENGTH = 100
MAX_NESTING = 64
MAX_SIGNATURE = 64  # inputs, parameters and outputs together
MAX_AXES = 32
MAX_TERMS = 256  # of a sum of axes, and so the parts of a `split` or a `concat`
MAX_SIZE_STEPS = 100_000  # in the derived sizes and sums of axes that all `build` lines work out together
MAX_CHAIN = 100  # reductions and gathers, each of which needs the one before
MAX_WINDOW_BITS = 48  # of the count of elements in a value that has a declared axis
MAX_POSITION = 12  # a short form's positions lie in -MAX_POSITION..MAX_POSITION - 1
