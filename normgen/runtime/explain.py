"""`op.explain`: takes a call to the figures of its passes. It reads no array's values, and needs no GPU."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from normgen.binding.call_text import call_text_of
from normgen.binding.jobs import Job, Storage
from normgen.binding.overlap import Aliases, Overlaps
from normgen.binding.signature import Arguments, Signature
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.device.architectures import arch_number
from normgen.device.base import Device
from normgen.device.gpu import open_gpu
from normgen.errors import CallError, DeviceError
from normgen.explain.figures import Figures, PlannedPass, figures_of
from normgen.explain.report import BACKWARD, FORWARD, TRAINING_FORWARD, Explanation, records, summary
from normgen.ir.program import Role
from normgen.runtime.definition import Definition
from normgen.runtime.staged_outputs import with_staged_outputs
from normgen.runtime.traced import describe_array
from normgen.runtime.validate import validate_arguments
from normgen.schedule.target import OLDEST_ARCH, Target

_WITHOUT_A_GPU = 90
_APART = 1 << 60  # bytes between the made-up addresses of two memories


class Arrays:
    """How `explain` looks at the arrays of a registered library."""

    def describe(self, op: str, name: str, array: Any) -> tuple[View, Hashable, int]:
        """Its view, its memory, and its first byte there."""
        return describe_array(op, name, array)

    def checked(self, signature: Signature, arguments: Arguments) -> tuple[Arguments, Storage, Device | None]:
        """The arguments with any options that the library adds, how it stores dtypes, and their GPU."""
        _, home = validate_arguments(signature, arguments.arrays)
        return arguments, home.library.storage, home.device


ARRAYS = Arrays()


def local_target() -> Target:
    """This machine's first GPU, or the usual one if it has none."""
    try:
        return open_gpu().target
    except DeviceError:
        return Target.of(_WITHOUT_A_GPU)


def costed(
    definition: Definition, job: Job, target: Target, in_place: Aliases = frozenset()
) -> tuple[Plan, Figures]:
    """A pass's plan and what it costs. A state is always written in place."""
    states = {(state.name, state.owner) for state in job.program.stored(Role.STATE)}
    search = cache(lambda job: definition.plan_with_stages(job, target))
    job, plan, staged = with_staged_outputs(job, in_place | states, lambda job: search(job)[0])
    with definition.lock:
        forward = definition.programs.training(job.recipe).forward if job.recipe.backward else job.program
    return plan, figures_of(PlannedPass(definition.op, job, forward, plan, search(job)[1], target, staged))


def explain_call(
    called: Definition, library: Arrays, inputs: Sequence[Any], keywords: dict[str, Any], wrt: Any
) -> Explanation:
    target = _named_target(called.signature, keywords)
    if keywords.get("sharded"):
        raise CallError(
            f"{called.op.name}: `explain` has no figures for exchanges between ranks; "
            "leave out `sharded=` for those of one shard by itself"
        )
    definition = called.for_call(inputs, keywords, library.describe)
    op, signature = definition.op, definition.signature
    (arrays, parameters, options), storage, device = library.checked(
        signature, signature.bind(inputs, keywords)
    )
    target = target or (device.target if device else local_target())
    described = {name: library.describe(op.name, name, of) for name, of in signature.by_name(arrays).items()}
    views = {name: view for name, (view, _, _) in described.items()}
    names = signature.wrt(options.wrt if wrt is None else wrt)

    plain = definition.forward_job(views, parameters, options._replace(wrt=None), storage)
    in_place = _aliases(plain, described)
    passes = {FORWARD: costed(definition, plain, target, in_place)[1]}
    given = {name: view for name, view in views.items() if name in signature.inputs}
    training = definition.forward_job(given, parameters, options._replace(wrt=names), storage)
    with definition.lock:
        has_gradient = definition.programs.has_gradient(training.recipe)
    if has_gradient:
        passes[TRAINING_FORWARD] = costed(definition, training, target)[1]
        passes[BACKWARD] = costed(definition, definition.backward_job(training), target)[1]

    build = call_text_of(op, plain.views, dict(zip(signature.parameters, parameters, strict=True)))
    trains = names != "default" and given == views
    explanation = Explanation(records(op.name, build, target.arch, passes, trains))
    explanation.text = summary(build, {target.arch: passes})
    return explanation


def _named_target(signature: Signature, keywords: dict[str, Any]) -> Target | None:
    """Takes `arch=` out of the keywords. An op may have an argument of that name, which is never text."""
    is_own = "arch" in signature.inputs or "arch" in signature.parameters
    if (is_own and not isinstance(keywords.get("arch"), str)) or (arch := keywords.pop("arch", None)) is None:
        return None
    number = arch_number(str(arch))
    if number is None or number < OLDEST_ARCH:
        raise CallError(
            f'{signature.op.name}: `arch` is {arch!r}; name one from sm_{OLDEST_ARCH} on, as in arch="sm_90"'
        )
    return Target.of(number)


def _aliases(job: Job, described: Mapping[str, tuple[View, Hashable, int]]) -> Aliases:
    """Refuses the overlaps that a call would."""
    memories = list(dict.fromkeys(memory for _, memory, _ in described.values()))
    addresses = [memories.index(memory) * _APART + start for _, memory, start in described.values()]
    places = {name: place for place, name in enumerate(described)}
    places |= {state.name: places[state.owner] for state in job.program.stored(Role.STATE)}
    return Overlaps(job.program.name, job.views, places, job.program).aliases(dict(enumerate(addresses)))
