"""Checks a forward call in full, and writes its fast path."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from normgen.binding.signature import INTEGERS, Arguments, Signature
from normgen.ir.dtypes import Kind
from normgen.ir.program import Role
from normgen.runtime.call import CallWriter
from normgen.runtime.code import PythonCode, or_none, variables
from normgen.runtime.definition import Definition, Views
from normgen.runtime.fastpath import FastPaths, write_call
from normgen.runtime.validate import validate_arguments

Ending = Callable[[CallWriter, str], None]  # writes a path's last lines, given the expression for the outputs


def return_outputs(call: CallWriter, outputs: str) -> None:
    call.code.body.append(f"return {outputs}")


def run_forward(
    definition: Definition,
    paths: FastPaths,
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    arguments: Arguments,
    ending: Ending = return_outputs,
    bundle: bool = True,
    layouts: Views | None = None,
) -> Any:
    """`arguments` are `inputs` and `keywords`, bound. `layouts` says how new outputs must lie."""
    op, signature, (arrays, parameters, options) = definition.op, definition.signature, arguments
    views, home = validate_arguments(signature, arrays)

    def write() -> PythonCode:
        job = definition.forward_job({**views, **(layouts or {})}, parameters, options, home.library.storage)
        if bundle and home.device is not None and definition.sharding is None:
            job = job.bundled()
        given = signature.by_name([None if array is None else place for place, array in enumerate(arrays)])
        given |= {state.name: given[state.owner] for state in job.program.stored(Role.STATE)}
        code = _code_for_arguments(signature, inputs, keywords, arguments)
        call = write_call(code, definition, job, home, given, arrays)
        outputs = [output.name for output in op.outputs]
        ending(call, call.arrays(outputs) if len(outputs) != 1 else f"array{call.places[outputs[0]]}")
        return code

    key = home, *views.items(), signature.sizes(parameters), options
    return paths.run_checked(key, write, inputs, keywords)


def _code_for_arguments(
    signature: Signature, inputs: Sequence[Any], keywords: Mapping[str, Any], arguments: Arguments
) -> PythonCode:
    """The start of a path. It knows a usual value at a glance, and puts others to the signature's check."""
    code, op = PythonCode("inputs, keywords", len(arguments.arrays)), signature.op
    code.give_up_if(f"len(inputs) != {len(inputs)}", f"len(keywords) != {len(keywords)}")
    code.unpack("array", len(inputs), "inputs")
    passed = list(range(len(inputs)))
    for name, value in keywords.items():
        code.guard += [f"try: value = keywords[{code.name(name)}]", "except KeyError: return None"]
        if name in signature.parameters:
            place = signature.parameters[name]
            parameter = op.parameters[place]
            unusual = "type(value) is not float"
            if parameter.kind is not Kind.REAL:
                unusual = f"(type(value) is not int or not {INTEGERS[0]} <= value <= {INTEGERS[-1]})"
            checked = f"{code.name(or_none(signature.number))}({code.name(parameter)}, value)"
            code.give_up_if(f"{unusual} and (value := {checked}) is None")
            if name in signature.sizing:
                code.give_up_if(f"value != {arguments.parameters[place]}")
            code.guard.append(f"parameter{place} = value")
        elif name in signature.inputs:
            passed.append(signature.inputs[name])
            code.guard.append(f"array{passed[-1]} = value")
        elif value is None or name == "deterministic":
            code.give_up_if(f"value is not {code.name(value)}")
        elif name == "out_dtype":
            check, dtype = code.name(or_none(signature.dtype)), code.name(arguments.options.out_dtype)
            code.give_up_if(f"value is not {code.name(value)} and {check}(value) is not {dtype}")
        else:
            assert name == "out", "`sharded=` has chosen the definition"
            outs = range(len(op.inputs), len(arguments.arrays))
            passed += outs
            if isinstance(value, tuple | list):
                code.give_up_if(f"type(value) is not {code.name(type(value))}", f"len(value) != {len(outs)}")
                code.guard.append(f"{variables('array', outs)} = value")
            else:
                code.guard.append(f"array{outs[0]} = value")
    for name, place in signature.parameters.items():
        if name not in keywords:
            code.guard.append(f"parameter{place} = {code.name(arguments.parameters[place])}")
    if not signature.in_probabilities.keys().isdisjoint(keywords):
        values = variables("parameter", signature.in_probabilities.values())
        code.give_up_if(f"{code.name(signature.bad_probability)}{values}")
    code.give_up_if(*(f"array{place} is not None" for place in passed if arguments.arrays[place] is None))
    return code
