"""Decides for each shape whether a translation's op may run: it compiles the op and has it compared."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normgen.adapters.torch import private
from normgen.adapters.torch.tensors import are_plain, view_of
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.graph import walk
from normgen.ir.nodes import Placing
from normgen.runtime.definition import Views
from normgen.runtime.inspection import definition_in
from normgen.runtime.memo import remember
from normgen.torch.patching.comparison import Comparison
from normgen.torch.patching.dry_run import DryRun, Original
from normgen.torch.patching.patched_op import PatchedOp, definition_of
from normgen.torch.patching.precompile import CallJobs, preparation
from normgen.torch.patching.reader import PLAIN
from normgen.torch.patching.translation import Translation, layout_key
from normgen.torch.translation.recorder import is_recordable
from normgen.torch.translation.trace import operator_of
from normgen.torch.translation.writer import Spec

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Approval(NamedTuple):
    """The op for tensors of certain shapes and strides, and how its results must lie."""

    op: PatchedOp
    layouts: Views


class Approver:
    """Holds one translation, and decides once for each layout of the operands whether its op may run."""

    def __init__(self, translation: Translation) -> None:
        self.translation = translation
        self._verdicts: dict[Hashable, Approval | None] = {}
        self._ops: dict[Hashable, PatchedOp] = {}
        self._gradients_agree = False  # they are compared once, since that waits for a second compilation

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        return all(type(tensor) in PLAIN and is_recordable(tensor) for tensor in tensors) and (
            _key(tensors) in self._verdicts or self.translation.admits(tensors)
        )

    def has_verdict(self, tensors: Sequence[Tensor]) -> bool:
        return _key(tensors) in self._verdicts

    def approval(
        self, module: nn.Module, args: Any, kwargs: Any, tensors: Sequence[Tensor]
    ) -> Approval | None:
        """None if the original has to run. That is so for now if the verdict cannot be reached yet."""
        if (key := _key(tensors)) in self._verdicts:
            return self._verdicts[key]
        if tensors[0].is_cuda and private.is_capturing():  # a comparison has to wait for the GPU
            return None
        if (deferred := preparation.deferred) is None:
            remember(self._verdicts, key, verdict := self._judge(module, args, kwargs, tensors))
            return verdict
        if (self, key) not in deferred.comparisons:
            deferred.comparisons[self, key] = partial(self._judge_if_unchanged, module, args, kwargs)
            self._judge(module, args, kwargs, tensors)
        return None

    def _judge_if_unchanged(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        tensors = self.translation.operands(module, args, kwargs)
        if tensors and self.takes(tensors) and are_plain(tensors) and not private.is_watched():
            self.approval(module, args, kwargs, tensors)

    def _judge(self, module: nn.Module, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Approval | None:
        translation, spec, is_deferred = self.translation, self.translation.spec, preparation.deferred
        # If a training call comes before backward, some of PyTorch's kernels use the new statistics.
        is_uncertain = translation.uses_running_stats or any(map(Tensor.is_inference, tensors))
        if spec is None or (is_uncertain and translation.differentiates):
            return None
        with_gradients = translation.differentiates and not (self._gradients_agree or is_deferred)
        try:
            comparison = Comparison(
                Original(module, args, kwargs, tensors),
                tensors,
                translation.written,
                with_gradients=with_gradients,
                keeps_values=_computes_positions(spec),
            )
        except Exception:  # the original raises it again, unless the samples have exhausted the memory
            return None
        try:
            approval = self._compile(module, spec, tensors, comparison.expected)
            if not approval or is_deferred:
                return None
            if not comparison.agrees(partial(approval.op.run_once, layouts=approval.layouts)):
                return None
        except (CallError, torch.OutOfMemoryError):
            return None
        self._gradients_agree |= with_gradients
        return approval

    def _compile(
        self, module: nn.Module, spec: Spec, tensors: Sequence[Tensor], original: DryRun
    ) -> Approval | None:
        """Starts to compile both passes of an op that keeps and writes as the original does."""
        written = self.translation.written
        skip_version_bump = frozenset(
            spec.names[place] for place in written if place not in original.version_bumped
        )
        definition = definition_of(spec, skip_version_bump)
        outputs = [output.name for output in definition.op.outputs]
        is_usual = len(outputs) == len(original.outputs) and all(map(_is_dense, original.outputs))
        if not is_usual or any(state.requires_grad for state in original.states):
            return None
        layouts = dict(zip(outputs, (self._layout(y, tensors[0]) for y in original.outputs), strict=True))
        free = [name for place, name in enumerate((*spec.names, *outputs)) if place not in original.saved]
        exposed = CallJobs(definition, tensors, spec.keywords, layouts).kept(free, by_any_order=True)
        settings = skip_version_bump, exposed, tuple(original.reached)
        op = self._ops.get(settings) or self._ops.setdefault(settings, PatchedOp(spec, *settings))
        jobs = CallJobs(op.definition, tensors, spec.keywords, layouts)
        if jobs.kept(free):
            return None
        jobs.start_compiling(module, outputs)
        return Approval(op, layouts)

    def _layout(self, output: Tensor, first: Tensor) -> View:
        order = _CHANNELS_LAST.get(first.dim())
        keeps = self.translation.keeps_layout and order and first.is_contiguous(memory_format=order)
        view = view_of(output)
        if keeps and output.shape == first.shape and not first.is_contiguous():
            return View(view.dtype, view.shape, first.stride())
        return view


def _key(tensors: Sequence[Tensor]) -> Hashable:
    return len(set(map(id, tensors))), *[(*layout_key(tensor), tensor.is_inference()) for tensor in tensors]


def _computes_positions(spec: Spec) -> bool:
    return any(isinstance(node, Placing) for node in walk(definition_in(operator_of(spec)).op.values))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
