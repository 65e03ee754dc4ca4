"""What Dynamo sees of a call: one node, which AOTAutograd then traces down to the registered ops."""

from collections.abc import Sequence
from typing import Any

import torch

from normgen.adapters.torch import registered

_node = torch.compiler.allow_in_graph(registered.call)


def call(operator: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if keywords.get("sharded") is not None:
        return _outside_graphs(operator, inputs, keywords)
    for name, place in operator._states:
        state = inputs[place] if place < len(inputs) else keywords.get(name)
        if type(state) is torch.Tensor and state.requires_grad and state.is_leaf:
            # Ties the graph to this one: Dynamo's guards do not tell a leaf from a result.
            id(state)
    return _node(operator._handle, inputs, keywords)


@torch.compiler.disable
def _outside_graphs(operator: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """For collectives: a compiler that cannot see them could drop or reorder them on one rank alone."""
    return operator(*inputs, **keywords)
