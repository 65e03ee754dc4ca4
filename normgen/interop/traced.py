"""What Dynamo sees of a call: one node, which AOTAutograd then traces down to the registered ops.

It is a module of its own because importing Dynamo takes seconds.
"""

from collections.abc import Callable
from typing import Any

import torch

from normgen.interop import registered

call = torch.compiler.allow_in_graph(registered.call)


@torch.compiler.disable
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
