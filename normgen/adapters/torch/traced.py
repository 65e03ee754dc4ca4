"""What Dynamo sees of a call: one node, which AOTAutograd then traces down to the registered ops."""

from collections.abc import Sequence
from typing import Any

import torch

from normgen.adapters.torch import registered

_node = torch.compiler.allow_in_graph(registered.call)


def call(operator: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if keywords.get("sharded") is None:
        return _node(operator._handle, inputs, keywords)
    return _outside_graphs(operator, inputs, keywords)


@torch.compiler.disable
def _outside_graphs(operator: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """For collectives: a compiler that cannot see them could drop or reorder them on one rank alone."""
    return operator(*inputs, **keywords)
