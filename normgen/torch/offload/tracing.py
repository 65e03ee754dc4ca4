"""Finds out what a module's `forward` computes, by running it on fake tensors."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from normgen.torch.offload.cores import core_at
from normgen.torch.offload.formula import TRANSLATED, longest_formula
from normgen.torch.offload.fusion import Fusion
from normgen.torch.offload.nodes import CASTS, EXAMPLE, Unmatched, example

_PLAIN_TYPES = {bool, int, float, str, type(None), tuple, torch.Size, torch.dtype}
_QUESTIONS = {"__get__", "size", "dim", "is_floating_point"}
_KNOWN_CALLS = {*_QUESTIONS, *TRANSLATED, "layer_norm", "rms_norm", "group_norm"}
_INPUT = "the input"  # no parameter can clash with it and still be an attribute


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Traced(NamedTuple):
    kind: str
    op: Callable[..., Tensor]
    parameters: tuple[str, ...]  # the names of those that the op takes after the input


def settings_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    """The attributes that a trace may read. It is valid for as long as they stay the same."""
    return tuple([item for item in vars(module).items() if type(item[1]) in _PLAIN_TYPES])


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, which FSDP and DataParallel turn into plain attributes."""
    attributes: Sequence[tuple[str, Any]] = (*module._parameters.items(), *vars(module).items())
    return {name: value for name, value in attributes if issubclass(type(value), Tensor)}


def trace(kind: type[nn.Module], module: nn.Module, x: Operand, parameters: dict[str, Operand]) -> Traced:
    """The op that equals the `forward` of `kind` for such operands, under the present autocast."""
    recorder = _Recorder()
    stand_in = object.__new__(kind)
    nn.Module.__init__(stand_in)
    vars(stand_in).update(settings_of(module))
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad(), FakeTensorMode():
        source = recorder.operand(_INPUT, x)
        fakes = {name: recorder.operand(name, operand) for name, operand in parameters.items()}
        vars(stand_in)["_parameters"] = dict.fromkeys(module._parameters) | fakes
        before = settings_of(stand_in), list(vars(stand_in))
        try:
            with _quietly(), recorder:
                result = stand_in.forward(source)
        except Unmatched:
            raise
        except Exception as error:
            raise Unmatched(f"its forward cannot be traced on one input ({type(error).__name__})") from error
    if before != (settings_of(stand_in), list(vars(stand_in))):
        raise Unmatched("its forward changes the module")
    return _as_op(recorder.graph, recorder.nodes.get(id(result)))


@contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log a traceback for every error, and here errors are expected."""
    logger, refuse = logging.getLogger(FakeTensorMode.__module__), lambda record: False
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)


def _as_op(graph: Graph, result: Node | None) -> Traced:
    calls = {node for node in graph.nodes if node.op != "placeholder"}
    graph.output(result)
    for core in filter(None, map(core_at, graph.nodes)):
        formula = longest_formula(core)
        if formula is None or formula.end is not result:
            continue
        fusion = Fusion(formula)
        operands = [node for node, _ in fusion.inputs.values()]
        names = [node.meta.get("name") for node in operands]
        if (
            calls == fusion.members
            and not core.state
            and names[0] == _INPUT
            and not {None, _INPUT} & set(names[1:])
        ):
            return Traced(core.kind, fusion.operator(example(result).dtype), tuple(map(str, names[1:])))
    raise Unmatched("its forward is not just a norm that normgen can translate")


class _Recorder(TorchFunctionMode):
    """Builds the graph that TorchDynamo would, at a small part of the cost."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.nodes: dict[int, Node] = {}  # by the id of the example, which the node keeps alive

    def operand(self, name: str, operand: Operand) -> Tensor:
        tensor = torch.empty(operand.shape, dtype=operand.dtype, device=operand.device)
        self._note(self.graph.placeholder("operand"), tensor).meta["name"] = name
        return tensor

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name == "_set_grad_enabled" or not torch.is_grad_enabled():
            raise Unmatched("its forward turns gradients off or defines its own")
        if name not in _KNOWN_CALLS:
            raise Unmatched(f"its forward calls `{name}`")
        result = func(*args, **(kwargs or {}))
        if name in _QUESTIONS and not isinstance(result, Tensor):
            return result
        if name in CASTS and result is args[0]:
            return result
        operands: Any = map_aggregate((tuple(args), kwargs or {}), self._node_of)
        if func.__qualname__.startswith(("Tensor.", "TensorBase.")):
            self._note(self.graph.call_method(name, *operands), result)
        else:
            self._note(self.graph.call_function(func, *operands), result)
        return result

    def _note(self, node: Node, value: Any) -> Node:
        node.meta[EXAMPLE] = value
        self.nodes[id(value)] = node
        return node

    def _node_of(self, value: Any) -> Any:
        return self.nodes[id(value)] if isinstance(value, Tensor) else value
