"""Runs a region's op, with its results in the orders that the graph wants."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

from torch import Tensor

from normgen.adapters.torch import private
from normgen.adapters.torch.autograd import with_modes
from normgen.adapters.torch.eager import end_with_autograd
from normgen.adapters.torch.tensors import are_plain, has_tangent
from normgen.binding.jobs import Job
from normgen.binding.signature import Options
from normgen.errors import CallError
from normgen.ir.program import Role
from normgen.runtime.backward import Backward
from normgen.runtime.call import CallWriter
from normgen.runtime.code import PythonCode
from normgen.runtime.definition import Source, Views
from normgen.runtime.fastpath import FastPaths, code_for_lists, write_call
from normgen.runtime.operator import Operator, restore
from normgen.runtime.validate import Home, validate_arguments
from normgen.torch.compiling.definitions import definition_for
from normgen.torch.compiling.layouts import Order
from normgen.torch.compiling.nodes import dense_strides
from normgen.torch.compiling.programs import Savings
from normgen.torch.compiling.replay import Formula

ViewMaker = Callable[..., tuple[Tensor, ...]]


class RegionCall:
    """The call of one op, for all regions of a graph that are alike."""

    def __init__(
        self,
        formula: Formula,
        savings: Savings,
        orders: Sequence[Order],  # of all outputs
        viewed: Sequence[int] = (),  # the inputs that `make_views` takes
        make_views: ViewMaker | None = None,
        spent: Sequence[int] = (),  # the inputs that it may overwrite
    ) -> None:
        self.definition = definition_for(formula.text, savings)
        self._formula, self._orders = formula, orders
        self._stored, self._repeated = savings.stored, savings.repeated
        self._viewed, self._make_views = viewed, make_views
        self._spent = spent
        self._names = [output.name for output in self.definition.op.outputs]
        self._paths = FastPaths()
        self._parameters = self.definition.signature.bind(
            self.definition.op.inputs, formula.keywords
        ).parameters

    @cached_property
    def function(self) -> Callable[..., tuple[Tensor, ...]]:
        """What the graph calls."""
        paths, parameters, call_cold = self._paths, self._parameters, self._call_cold

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            results = paths.latest(tensors, parameters)
            return call_cold(tensors) if results is None else results

        call.__name__ = call.__qualname__ = f"normgen_{self.definition.op.name}"
        return call

    def jobs(self, views: Views, options: Options) -> list[Job]:
        """The passes of a call on such inputs, for gradients that lie as the outputs do."""
        jobs = [forward := self._job(views, options)]
        if options.wrt and (backward := Backward(self.definition, forward)).differentiable:
            jobs.append(backward.job(backward.differentiable))
        return jobs

    def _job(self, views: Views, options: Options) -> Job:
        usual = self.definition.forward_job(views, self._parameters, options).views
        layouts = {
            name: replace(usual[name], strides=dense_strides(usual[name].shape, order))
            for name, order in zip(self._names, self._orders, strict=True)
        }
        return self.definition.forward_job({**views, **layouts}, self._parameters, options)

    def _call_cold(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if (results := self._paths.run(tensors, self._parameters)) is not None:
            return results
        if private.is_watched() or private.transforms_are_active() or not are_plain(tensors):
            return self._call_in_the_open(tensors)
        signature = self.definition.signature
        options = with_modes(signature, signature.bind(tensors, self._formula.keywords)).options
        views, home = validate_arguments(signature, tensors)

        def write() -> PythonCode:
            jobs = self.jobs(views, options)
            for job in (job for job in jobs if job.program.stores):
                if home.device is not None:  # so that both passes compile side by side
                    home.device.compile_ahead(self.definition.plan(job, home.device.target).kernels)
            return self._write(tensors, jobs[0], home)

        return self._paths.run_checked((home, *views.values(), options), write, tensors, self._parameters)

    def _write(self, tensors: Sequence[Tensor], job: Job, home: Home) -> PythonCode:
        if home.device is not None and private.saved_tensor_hooks(True) is None:
            job = job.bundled()
        given = dict(self.definition.signature.inputs)
        given |= {state.name: given[state.owner] for state in job.program.stored(Role.STATE)}
        given |= self._reused(job, home)
        code = code_for_lists(tensors, self._parameters)
        if job.program.stores:
            call = write_call(code, self.definition, job, home, given, tensors)
        else:
            home.library.write_guard(code, dict(enumerate(tensors)))
            call = CallWriter(code, self.definition, job, home, given, frozenset())
        call.places |= {name: next(code.free_places) for name in self._names[self._stored :]}
        first_repeat = len(self._names) - len(self._repeated)
        if self._make_views is not None:
            views = call.arrays(self._names[self._stored : first_repeat])
            sources = ", ".join(f"array{place}.detach()" for place in self._viewed)
            code.body.append(
                f"{views} = map({code.name(Tensor.detach)}, {code.name(self._make_views)}({sources}))"
            )
        for name, earlier in zip(self._names[first_repeat:], self._repeated, strict=True):
            code.body.append(f"array{call.places[name]} = array{call.places[self._names[earlier]]}.detach()")
        end_with_autograd(tensors, call, call.arrays(self._names))
        return code

    def _reused(self, job: Job, home: Home) -> dict[str, int]:
        """The outputs that take the place of a spent input, which the plan allows without a temporary."""
        if not self._spent or job.recipe.wrt is not None:
            return {}
        tensors, found = job.program.tensors, dict[str, int]()
        plan = None if home.device is None else self.definition.plan(job, home.device.target)
        for place, output in product(self._spent, self._names[: self._stored]):
            name = self.definition.op.inputs[place].name
            is_free = name in tensors and output not in found and place not in found.values()
            is_alike = (
                is_free
                and job.views[name] == job.views[output]
                and tensors[name].axes == tensors[output].axes
            )
            if is_alike and (plan is None or (output, name) in plan.in_place):
                found[output] = place
        return found

    @cached_property
    def _operator(self) -> Operator:
        return restore(*Source(self._formula.text).stored)

    def _call_in_the_open(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """As any op, which tracers, modes and transforms can see. It stores every output."""
        if any(map(has_tangent, tensors)):  # the formula detaches each output that needed no gradient
            raise CallError("a compiled graph takes no forward-mode tangent; make the dual tensor inside it")
        results = self._operator(*tensors, **self._formula.keywords)
        return tuple(map(in_order, [results] if len(self._names) == 1 else results or (), self._orders))


def in_order(tensor: Tensor, order: Order) -> Tensor:
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
