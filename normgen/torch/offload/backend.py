"""The `torch.compile` backend."""

import logging
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch
from torch.fx import GraphModule

_log = logging.getLogger("normgen.torch")


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Runs the graph's norms as normgen ops and compiles the rest with Inductor.

    `mode` and `options` are Inductor's, but for `options={"normgen.everywhere": True}`, which offloads
    even the norms that Inductor is expected to run faster.
    """
    # These imports take seconds, which a program that never compiles should not pay.
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx

    from normgen.torch.offload.rewrite import rewrite

    settings = {**list_mode_options(mode or "default"), **(options or {})}
    everywhere = settings.pop("normgen.everywhere", False)
    with config.patch(settings):
        _log.info("%s", rewrite(graph, everywhere))
    compiled: Any = compile_fx(graph, example_inputs, config_patches=settings)
    return compiled


# An installed normgen is found through its entry point, and PyTorch refuses to register a name twice.
if not entry_points(group="torch_dynamo_backends", name="normgen"):
    torch._dynamo.register_backend(backend, name="normgen")
