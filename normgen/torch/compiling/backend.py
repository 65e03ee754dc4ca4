"""The `torch.compile` backend."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Node

from normgen.adapters.torch.routes import call_by_handle
from normgen.errors import CallError
from normgen.runtime.definition import definition_of
from normgen.runtime.operator import Operator
from normgen.torch.compiling import checkpoints, overlap, private
from normgen.torch.compiling.compilation import Compilation
from normgen.torch.compiling.modes import Modes, modes_of
from normgen.torch.compiling.nodes import name_of, tensors_of
from normgen.torch.compiling.rewrite import Settings, rewrite
from normgen.torch.compiling.specs import write_specs
from normgen.torch.private import FakeTensor
from normgen.torch.report import Report

_log = logging.getLogger("normgen.torch")
_FAST_WITHOUT_INDUCTOR = {private.CHECKPOINT, "autograd_function_apply", "triton_kernel_wrapper_mutation"}


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Runs the work between the graph's matrix products, convolutions and attention as normgen ops.

    `options={"normgen.specs": folder}` writes their specs, and `{"normgen.everywhere": True}` takes even
    regions that are too small to pay or on the CPU. With a `mode` or any other option, which are Inductor's,
    Inductor compiles the graph around the ops.
    """
    others = dict(options or {})
    everywhere, folder = others.pop("normgen.everywhere", False), others.pop("normgen.specs", None)
    if unknown := [name for name in others if name.startswith("normgen.")]:
        raise CallError(
            f"the backend has no option `{unknown[0]}`, but `normgen.everywhere` and `normgen.specs`"
        )
    if not isinstance(folder, str | os.PathLike | None):
        raise CallError(f"`normgen.specs` takes the path of a folder, not {folder!r}")
    has_mode = mode not in (None, "default")
    reason = (
        "it has a mode or an option of Inductor's"
        if has_mode or others
        else _needs_inductor(graph, everywhere)
    )
    if (everywhere or _is_on_gpu(graph)) and not _has_tangents(graph):
        show = None if folder is None else partial(write_specs, Path(folder))
        settings = Settings(bool(everywhere), bool(reason), show)
        with Compilation() as compilation:
            _log.info("%s", _rewrite_all(graph, settings, Modes.current(), compilation))
    check, compiled = overlap.overlap_check(graph.graph), graph.forward
    if reason:
        _log.info("Inductor compiles the graph around normgen's ops, because %s", reason)
        compiled = private.compile_with_inductor(
            graph, example_inputs, private.inductor_options(mode or "default") | others
        )
    if check is None:
        return compiled

    def checked(*inputs: Any) -> Any:
        check(inputs)
        return compiled(*inputs)

    return checked


def _all_nodes(module: GraphModule) -> list[Node]:
    return [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]


def _is_on_gpu(module: GraphModule) -> bool:
    return any(tensor.is_cuda for node in _all_nodes(module) for tensor in tensors_of(node))


def _has_tangents(module: GraphModule) -> bool:
    """An op cannot tell that the graph has turned on forward mode, and would drop them."""
    return any(private.makes_dual(node.target) for node in _all_nodes(module))


def _needs_inductor(module: GraphModule, everywhere: bool) -> str:
    """Why the graph is only fast under Inductor, if it is."""
    if not (everywhere or _is_on_gpu(module)):
        return "it is not on a GPU"
    if any(isinstance(of, GraphModule) and private.checkpoints_selectively(of) for of in module.modules()):
        return "it has a selective checkpoint"
    for node in _all_nodes(module):
        name = getattr(node.target, "__name__", "")
        if isinstance(node.target, private.HigherOrderOperator) and name not in _FAST_WITHOUT_INDUCTOR:
            return f"it has `{name}`"
        if name_of(node).startswith("_foreach"):
            return "it works on lists of tensors, as an optimizer does"
        if subclasses := {type(tensor) for tensor in tensors_of(node)} - {FakeTensor}:
            return f"it has a {subclasses.pop().__name__}"
    return ""


def _rewrite_all(module: GraphModule, settings: Settings, modes: Modes, compilation: Compilation) -> Report:
    """The graph, and the bodies of its checkpoints."""
    report = rewrite(module, settings, modes, compilation)
    done = set[str]()
    for node in list(module.graph.nodes):
        if checkpoints.is_checkpoint(node):
            name, body = node.args[0].target, getattr(module, node.args[0].target)
            if name not in done:
                done.add(name)
                checkpoints.mark_inputs(node, body)
                inner = _rewrite_all(body, settings, modes_of(node), compilation)
                report.swapped.update({f"{name}.{key}": text for key, text in inner.swapped.items()})
                report.left.update({f"{name}.{key}": text for key, text in inner.left.items()})
            overlap.note_written_by(module.graph, node.args[1:], body.graph)
            if not settings.for_inductor:
                checkpoints.make_real(node, body)
        elif node.target is call_by_handle and not settings.for_inductor and not node.args[2].get("sharded"):
            operator, (_, inputs, keywords) = Operator(definition_of(node.args[0])), node.args
            node.target, node.args, node.kwargs = _named(operator), tuple(inputs), dict(keywords)
    module.recompile()
    return report


def _named(operator: Operator) -> Callable[..., Any]:
    def call_op(*inputs: Any, **keywords: Any) -> Any:
        return operator(*inputs, **keywords)

    return call_op


# An installed normgen is found through its entry point, and PyTorch refuses to register a name twice.
if not entry_points(group="torch_dynamo_backends", name="normgen"):
    private.register_backend(backend, "normgen")
