"""The only way to a launch: a function written for a checked call, which serves all calls that are like it.

The first call runs through it too. Its guard raises nothing and gives None for any other call, which then
meets the checks in full. So a warm call does just what a cold one does.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from normgen.binding.jobs import Job
from normgen.binding.overlap import Aliases, Overlaps
from normgen.runtime.call import CallWriter, write_evaluation
from normgen.runtime.code import PythonCode, or_none, variables
from normgen.runtime.definition import Definition
from normgen.runtime.launches import write_launches
from normgen.runtime.memo import remember
from normgen.runtime.sharded import write_sharded
from normgen.runtime.validate import Home

Path = Callable[[Sequence[Any], Any], Any]  # takes the arrays, and the keywords or the parameters
_TRIED_IN_TURN = 8
_COMPARED_EACH_TIME = 8  # pairs of arrays
_NO_SHAPE = AttributeError, IndexError, RuntimeError, TypeError  # of no array, a ragged one or a symbolic one


class FastPaths:
    """The generated functions of one entry point, one for each kind of call that it has seen."""

    def __init__(self) -> None:
        self.latest: Path = lambda arrays, others: None  # worth trying even before `run`
        self._by_shape: dict[Hashable, tuple[Path, ...]] = {}  # of the first array
        self._by_key: dict[Hashable, tuple[Path, ...]] = {}

    def run(self, arrays: Sequence[Any], others: Any) -> Any:
        """None unless the call is like a recent one."""
        try:
            paths = self._by_shape.get(arrays[0].shape, ())
        except _NO_SHAPE:
            paths = self._by_shape.get(None, ())
        for path in paths:
            if (results := path(arrays, others)) is not None:
                self.latest = path
                return results
        return None

    def run_checked(self, key: Hashable, write: Callable[[], PythonCode], arrays: Any, others: Any) -> Any:
        """`key` holds what the checks found."""
        for path in self._by_key.get(key, ()):
            if (results := path(arrays, others)) is not None:
                break
        else:
            path = write().define()
            _put_first(self._by_key, key, path)
            results = path(arrays, others)
            assert results is not None, "a guard admits the call that it was written for"
        self.latest = path
        _put_first(self._by_shape, getattr(arrays[0], "shape", None) if arrays else None, path)
        return results


def _put_first(paths: dict[Hashable, tuple[Path, ...]], key: Hashable, path: Path) -> None:
    others = (other for other in paths.get(key, ()) if other is not path)
    remember(paths, key, (path, *others)[:_TRIED_IN_TURN])


def code_for_lists(arrays: Sequence[Any], parameters: Sequence[Any]) -> PythonCode:
    """The start of a path that takes arrays like these, and parameters that are checked already."""
    code = PythonCode("given, parameters", len(arrays))
    code.give_up_if(f"len(given) != {len(arrays)}")
    code.unpack("array", len(arrays), "given")
    code.unpack("parameter", len(parameters), "parameters")
    code.give_up_if(*(f"array{place} is not None" for place, array in enumerate(arrays) if array is None))
    return code


def write_call(
    code: PythonCode,
    definition: Definition,
    job: Job,
    home: Home,
    given: Mapping[str, int],
    arrays: Sequence[Any],
) -> CallWriter:
    """The middle of a path: it guards the arrays and runs the job. `given` has each tensor's place."""
    (library, device), present = home, {at: array for at, array in enumerate(arrays) if array is not None}
    library.write_guard(code, present)
    addresses = {place: library.describe(array).address for place, array in present.items()}
    aliases = _guard_overlaps(code, Overlaps(definition.op.name, job.views, given, job.program), addresses)
    call = CallWriter(code, definition, job, home, dict(given), aliases)
    if device is not None:
        must_switch, stream = library.stream_expressions(code, device)
        switched = f"    with {code.name(library.switch_to)}({code.name(device)}): return {code.recursion}"
        code.body += [f"if {must_switch}:", switched, f"stream = {stream}"]
    write = write_evaluation if device is None else write_launches
    if definition.sharding is None:
        write(call)
    else:
        write_sharded(call, write, next(iter(present.items())))
    stored = [name for name in job.program.stores if job.views[name].bytes and name not in call.discarded]
    if written := {
        given[name]: job.views[name]
        for name in stored
        if name in given and job.program.tensors[name].owner not in definition.skip_version_bump
    }:
        library.write_notice(code, written)
    return call


def _guard_overlaps(code: PythonCode, overlaps: Overlaps, addresses: Mapping[int, int]) -> Aliases:
    """As long as no two arrays meet, part or slide along each other, the exact check is spared."""
    aliases, moved = overlaps.aliases(addresses), []
    for place, other, low, high in dict.fromkeys(overlaps.ranges.values()):
        apart, variable = addresses[place] - addresses[other], f"address{place} - address{other}"
        if place != other:
            moved.append(f"{variable} != {apart}" if low < apart < high else f"{low} < {variable} < {high}")
    if moved:
        every = "{" + ", ".join(f"{place}: address{place}" for place in addresses) + "}"
        exact = f"{code.name(or_none(overlaps.aliases))}({every}) != {code.name(aliases)}"
        condition = f"({' or '.join(moved)}) and {exact}"
        if len(moved) <= _COMPARED_EACH_TIME:
            code.give_up_if(condition)
        else:  # an allocator hands out the same addresses step after step
            key, passed = variables("address", addresses), code.name({})
            code.guard += [f"if {key} not in {passed}:", f"    if {condition}: return None"]
            code.guard.append(f"    {code.name(remember)}({passed}, {key}, None)")
    return aliases
