"""The gradient mode and the autocast under which each node of a graph runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normgen.torch.compiling import private
from normgen.torch.compiling.nodes import example

MODES = "normgen.modes"
_DEVICES = "cpu", "cuda"


class Modes(NamedTuple):
    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # the kinds of device for which it is on

    @staticmethod
    def current() -> "Modes":
        enabled = filter(torch.is_autocast_enabled, _DEVICES)
        return Modes(torch.is_grad_enabled(), tuple((of, torch.get_autocast_dtype(of)) for of in enabled))

    def with_autocast(self, device: str, dtype: Any = None, enabled: bool = True, *_: Any) -> "Modes":
        dtypes = dict(self.autocast)
        dtypes[device] = dtype or dtypes.get(device) or torch.get_autocast_dtype(device)
        return self._replace(autocast=tuple(of for of in dtypes.items() if enabled or of[0] != device))

    @contextmanager
    def for_replay(self) -> Iterator[None]:
        """This autocast, with gradients on: an op looks at the gradient mode when it is called."""
        dtypes = dict(self.autocast)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for device in (of for of in _DEVICES if of in dtypes or torch.is_autocast_enabled(of)):
                stack.enter_context(torch.autocast(device, dtypes.get(device), enabled=device in dtypes))
            yield


def note_modes(graph: Graph, modes: Modes) -> None:
    """`modes` hold when the graph begins."""
    for node in graph.nodes:
        node.meta[MODES] = modes
        if node.target is private.set_grad_enabled:
            modes = modes._replace(grad=bool(node.args[0]))
        elif node.target is private.enter_autocast:
            modes = modes.with_autocast(*node.args)
        elif node.target is private.exit_autocast:
            modes = modes._replace(autocast=modes_of(node.args[0]).autocast)
        elif node.target is private.enter_inference_mode:
            modes = modes._replace(grad=not all(node.args))
        elif node.target is private.exit_inference_mode:
            modes = modes._replace(grad=modes_of(node.args[0]).grad)


def modes_of(node: Node) -> Modes:
    return node.meta[MODES]


def needs_gradient(node: Node, reader: Node | None = None) -> bool:
    """Whether autograd tracks the node's value where it is computed, or where `reader` reads it."""
    return modes_of(reader or node).grad and getattr(example(node), "requires_grad", False)
