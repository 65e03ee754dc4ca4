"""Activation checkpoints, which in Dynamo's graph only tag their bodies for AOTAutograd."""

from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from normgen.torch.compiling import private
from normgen.torch.compiling.nodes import example


def is_checkpoint(node: Node) -> bool:
    return isinstance(node.target, private.HigherOrderOperator) and node.target.__name__ == private.CHECKPOINT


def mark_inputs(node: Node, body: GraphModule) -> None:
    """Tells the body which of its inputs are parameters or buffers."""
    for outer, placeholder in zip(node.args[1:], body.graph.find_nodes(op="placeholder"), strict=True):
        if isinstance(outer, Node) and outer.op == "placeholder":
            private.share_marks(outer, placeholder)


def make_real(node: Node, body: GraphModule) -> None:
    """Makes the node keep only its inputs, and run its body again for backward."""
    inputs = body.graph.find_nodes(op="placeholder")
    # PyTorch would refuse an input that the body writes, as a batch norm does its counter.
    is_checked = [not private.is_static(of) or example(of).requires_grad for of in inputs]

    def checkpointed(body: GraphModule, *args: Any, **keywords: Any) -> Any:
        unchecked = [None if checked else of for of, checked in zip(args, is_checked, strict=True)]

        def run(*given: Any) -> Any:
            return body.forward(
                *(ours if theirs is None else theirs for ours, theirs in zip(unchecked, given, strict=True))
            )

        given = (of if checked else None for of, checked in zip(args, is_checked, strict=True))
        return checkpoint(run, *given, use_reentrant=False, **keywords)

    node.target = checkpointed
    node.kwargs = {
        name: value for name, value in node.kwargs.items() if name not in ("use_reentrant", "context_fn")
    }
