"""Runs PyTorch code on fake tensors, and notes the value of each tensor as a term of the language."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.torch.private import without_dispatch_modes, without_torch_function
from normgen.torch.translation import frames, private
from normgen.torch.translation.calls import Recording
from normgen.torch.translation.functions import Functions
from normgen.torch.translation.memory import Memory, TracedInput
from normgen.torch.translation.operators import Operators
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import flat
from normgen.torch.translation.terms import Term, Value


def is_recordable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    dtype = DTYPE_OF_TORCH.get(tensor.dtype)
    return is_dense and dtype is not None and not dtype.is_packed and tensor.numel() > 0


def check_recordable(name: str, tensor: Tensor) -> None:
    if not is_recordable(tensor):
        raise Untranslatable(f"`{name}` is empty, or no dense tensor of a dtype that the language has")


class Recorder:
    def __init__(
        self,
        rounds: bool = True,
        names: bool = False,
        symbols: bool = True,
        device: torch.device | None = None,
        products: bool = False,
    ) -> None:
        """With `names`, terms are named after the code's variables.

        Without `symbols`, the code gets each size as an int, and so fixes it. `device` is the one that the
        code is told its tensors are on, if not their own. With `products`, what takes many steps for each
        element translates too: short matrix products, depthwise convolutions and sorts.
        """
        self.recording = Recording(rounds, products)
        self._memory = Memory(self.recording)
        self._operators = Operators(self.recording, self._memory, self.refuse)
        self._functions = Functions(
            self.recording, self._memory, self._operators, self.refuse, self._name_variables, symbols, device
        )
        self.inputs, self.shapes = self._memory.inputs, self.recording.history
        self.operators, self.log = self._operators.names, self._operators.log
        self.branches = self._functions.branches
        self._names, self._refusal = names, ""

    def input(self, name: str, example: Tensor, device: torch.device | None = None) -> Tensor:
        """A fake that is like the example, but perhaps for its device."""
        with without_dispatch_modes(), without_torch_function(), torch.inference_mode(False):
            check_recordable(name, example)
            like = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta")
            is_parameter = isinstance(example, torch.nn.Parameter)
            fake = private.fake_of(self._operators.fakes, like, device or example.device, is_parameter)
            dims, own = tuple(map(self.recording.sizes.input_dim, fake.shape)), frozenset({len(self.inputs)})
            loaded = Term("input", axes=flat(dims), detail=fake.dtype, promotion=own, name=name)
            self.inputs.append(
                TracedInput(name, fake, Value(loaded, dims, fake.dtype, own), example.requires_grad)
            )
            self.recording.assume.input_dtypes.append(fake.dtype)
        self._memory.bind(fake, self.inputs[-1].value)
        return fake

    def run(self, code: Callable[[], Any]) -> Any:
        """Below autograd, an operator such as `layer_norm` arrives whole, after autocast's casts."""
        logger, silence = logging.getLogger(private.FakeTensorMode.__module__), lambda record: False
        with ExitStack() as stack:
            logger.addFilter(silence)  # fake tensors log a traceback for every error
            stack.callback(logger.removeFilter, silence)
            for context in (
                without_dispatch_modes(),
                private.set_forward_grad(True),
                private.below_autograd(),
                self._operators.fakes,
                self._operators,
                self._functions,
            ):
                stack.enter_context(context)
            try:
                return code()
            finally:
                self._functions.note_branches()
                if self._refusal:  # even if the code has caught it
                    raise Untranslatable(self._refusal)

    def refuse(self, reason: str) -> Untranslatable:
        self._refusal = self._refusal or reason + frames.place(Recorder.run.__code__)
        return Untranslatable(self._refusal)

    def value(self, tensor: Tensor) -> Value:
        """Of a tensor that the code leaves behind."""
        value = self._memory.read(tensor)
        self.log.append(f"tensor {self._memory.serial(tensor)}")
        return value

    def are_new(self, tensors: Sequence[Tensor]) -> bool:
        """Whether each has memory of its own."""
        return self._memory.are_new(tensors)

    def _name_variables(self) -> None:
        for name, variable in frames.variables(Recorder.run.__code__) if self._names else ():
            value = self._memory.known(variable)
            if value is not None and value.term.operands and not value.term.name:
                value.term.name = name
