"""What Dynamo sees of a call: one node, which AOTAutograd then traces down to the registered ops."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from normgen.adapters.torch import routes

_node = torch.compiler.allow_in_graph(routes.call_by_handle)


def call(operator: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if (sharded := keywords.get("sharded")) is not None:
        if not (isinstance(sharded, dict) and len(sharded) < 2 and all(map(_is_group, sharded.values()))):
            return _outside_graphs(operator, inputs, keywords)
        keywords = {**keywords, "sharded": {axis: group.group_name for axis, group in sharded.items()}}
    for name, place in operator._states:
        state = inputs[place] if place < len(inputs) else keywords.get(name)
        if type(state) is torch.Tensor and state.requires_grad and state.is_leaf:
            # Ties the graph to this one: Dynamo's guards do not tell a leaf from a result.
            id(state)
    return _node(operator._handle, inputs, keywords)


def _is_group(value: Any) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


@torch.compiler.disable
def _outside_graphs(operator: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """For a `sharded=` that names no process group, which the op then refuses or takes as it is."""
    return operator(*inputs, **keywords)
