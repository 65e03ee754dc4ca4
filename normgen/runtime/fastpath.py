"""The only way to a launch: a function written for a checked call, which serves all calls that are like it.

The first call runs through it too. Its guard raises nothing and gives None for any other call, which then
meets the checks in full. So a warm call does just what a cold one does.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from normgen.binding.jobs import Job
from normgen.runtime.call import Call, HostCall
from normgen.runtime.code import Code
from normgen.runtime.definition import Definition
from normgen.runtime.device_call import DeviceCall
from normgen.runtime.examiner import Home
from normgen.runtime.memo import remember
from normgen.runtime.sharded import ShardedCall

Path = Callable[[Sequence[Any], Any], Any]  # takes the arrays, and the keywords or the parameters
_TRIED_IN_TURN = 8
_NO_SHAPE = AttributeError, IndexError, RuntimeError, TypeError  # of no array, a ragged one or a symbolic one


class FastPaths:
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

    def run_checked(
        self, key: Hashable, write: Callable[[], Code], arrays: Sequence[Any], others: Any
    ) -> Any:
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


def code_for_lists(arrays: Sequence[Any], parameters: Sequence[Any]) -> Code:
    """The start of a path that takes arrays like these, and parameters that are checked already."""
    code = Code("given, parameters")
    code.give_up_if(f"len(given) != {len(arrays)}")
    code.unpack("array", len(arrays), "given")
    code.unpack("parameter", len(parameters), "parameters")
    code.give_up_if(*(f"array{place} is not None" for place, array in enumerate(arrays) if array is None))
    return code


def write_call(
    code: Code, definition: Definition, job: Job, home: Home, given: Mapping[str, int], arrays: Sequence[Any]
) -> Call:
    """The middle of a path: it guards the arrays and runs the job. `given` has each tensor's place."""
    kind = HostCall if home.device is None else DeviceCall
    if definition.sharding is None:
        call: Call = kind(definition, job, home, given, len(arrays))
    else:
        call = ShardedCall(definition, job, home, given, len(arrays), kind)
    library = home.library
    library.write_guard(code, {place: array for place, array in enumerate(arrays) if array is not None})
    call.write(code, [0 if array is None else library.address(array) for array in arrays])
    if call.written:
        library.write_notice(code, call.written)
    return call
