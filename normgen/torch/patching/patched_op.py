"""The op that runs in place of a module's `forward`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from torch import Tensor

from normgen.adapters.torch import eager
from normgen.errors import CallError
from normgen.runtime.definition import Definition, Views
from normgen.runtime.fastpath import FastPaths
from normgen.runtime.inspection import definition_in
from normgen.runtime.library import loads
from normgen.torch.patching import scratch
from normgen.torch.translation.writer import Spec

Reached = tuple[frozenset[int], ...]  # for each output, the operands that its gradient goes to


class PatchedOp:
    """A spec's op, which leaves the model no other traces than the original does.

    It keeps copies of the tensors named in `copied`, since a model may overwrite at any step what the
    original does not keep. `skip_version_bump` names the state whose version the original does not bump.
    """

    def __init__(
        self, spec: Spec, skip_version_bump: frozenset[str], copied: tuple[str, ...], reached: Reached
    ) -> None:
        self.definition = definition_of(spec, skip_version_bump, copied, reached)
        self.keywords = spec.keywords
        self.paths = FastPaths()  # only for calls that have been compared with the original
        # Makes the module's result from the op's, unless they are the same.
        self.finish: Callable[[Any], Any] | None = None
        if copied:
            self.finish = itemgetter(0 if len(reached) == 1 else slice(len(reached)))

    def repeat(self, tensors: Sequence[Tensor]) -> Any:
        """Runs the op by a fast path. Gives None unless a call like this one has run."""
        if (result := self.paths.latest(tensors, self.keywords)) is None:
            result = self.paths.run(tensors, self.keywords)
        return result if result is None or self.finish is None else self.finish(result)

    def run(self, tensors: Sequence[Tensor], layouts: Views) -> Any:
        """Runs the op. Gives None, and runs nothing, if it refuses the call, as when two tensors overlap."""
        if (result := self.repeat(tensors)) is not None:
            return result
        try:
            return self._finished(eager.call(self.definition, self.paths, tensors, self.keywords, layouts))
        except CallError:
            return None

    def run_once(self, tensors: Sequence[Tensor], layouts: Views | None = None) -> Any:
        """Runs the op and leaves no fast path behind, for a call that has not been approved."""
        return self._finished(eager.call(self.definition, FastPaths(), tensors, self.keywords, layouts))

    def _finished(self, result: Any) -> Any:
        return result if self.finish is None else self.finish(result)


def definition_of(
    spec: Spec, skip_version_bump: frozenset[str], copied: tuple[str, ...] = (), reached: Reached = ()
) -> Definition:
    differ = len(set(filter(None, reached))) > 1
    return _definition(spec.text, spec.name, skip_version_bump, copied, reached if differ else ())


@lru_cache(256)
def _definition(
    text: str, name: str, skip_version_bump: frozenset[str], copied: tuple[str, ...], reached: Reached
) -> Definition:
    definition = definition_in(loads(text)[name])
    definition = definition.derived("with_copies", copied) if copied else definition
    definition.skip_version_bump, definition.take_zeros = skip_version_bump, scratch.take
    definition.reached = reached
    return definition
