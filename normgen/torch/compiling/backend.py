"""The `torch.compile` backend."""

import logging
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

from torch.fx import GraphModule

from normgen.torch.compiling import private
from normgen.torch.compiling.rewrite import rewrite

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
    settings = {**private.inductor_options(mode or "default"), **(options or {})}
    everywhere = settings.pop("normgen.everywhere", False)
    with private.inductor_config().patch(settings):
        _log.info("%s", rewrite(graph, everywhere))
    return private.compile_with_inductor(graph, example_inputs, settings)


# An installed normgen is found through its entry point, and PyTorch refuses to register a name twice.
if not entry_points(group="torch_dynamo_backends", name="normgen"):
    private.register_backend(backend, "normgen")
