"""Lets a region hand its input on to later readers, so that its backward pass adds their gradients.

Autograd would add them in a pass of its own, as for a block's residual stream or a tied embedding.
"""

from collections.abc import Mapping

from torch import Tensor
from torch.fx import Node

from normgen.torch.compiling import boundaries
from normgen.torch.compiling.editing import computed_node, own_step
from normgen.torch.compiling.effects import Memory, is_view, memory_of
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import count, tensor_operands
from normgen.torch.compiling.traits import Kind, kind_of


def pass_on(tensor: Tensor) -> Tensor:
    return tensor


_PASS_ON = own_step(pass_on)


def pass_inputs_on(group: list[Node], taken: set[Node], phases: Mapping[Node, int], visible: Memory) -> None:
    """Adds a member to the group for each input that it can hand on. `phases` are those of its segment."""
    phase = phases[group[0]]
    for reader in [node for node in group if not is_view(node) and needs_gradient(node)]:
        for source in tensor_operands(reader):
            is_outside = kind_of(source) is not Kind.FUSIBLE and not memory_of([source]) & visible
            if not (is_outside and needs_gradient(source, reader) and count(source) >= boundaries.LARGE):
                continue
            later = [
                user
                for user in source.users
                if user > reader
                and user.target is not _PASS_ON
                and phases.get(user, phase + 1) >= phase + (user in taken)
            ]
            if later:
                group.append(passed := computed_node(reader, _PASS_ON, source))
                for user in later:
                    user.replace_input_with(source, passed)
    group.sort()
