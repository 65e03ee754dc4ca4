"""Checks a forward call in full, and writes its fast path."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from normgen.binding.overlap import known_as
from normgen.binding.signature import INTEGERS, Arguments, Signature
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import Kind
from normgen.ir.program import Role
from normgen.runtime.call import Call
from normgen.runtime.code import Code, variables
from normgen.runtime.definition import Definition
from normgen.runtime.examiner import Examiner, Home
from normgen.runtime.fastpath import FastPaths, write_call

Ending = Callable[[Code, Call, str], None]  # writes a path's last lines, given the expression for the outputs


def return_outputs(code: Code, call: Call, outputs: str) -> None:
    code.body.append(f"return {outputs}")


def run_forward(
    definition: Definition,
    paths: FastPaths,
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    arguments: Arguments,
    ending: Ending = return_outputs,
    bundle: bool = True,
) -> Any:
    """`arguments` are `inputs` and `keywords`, bound."""
    op, signature, (arrays, parameters, options) = definition.op, definition.signature, arguments
    views, home = examine(signature, arrays)

    def write() -> Code:
        job = definition.forward_job(views, parameters, options, home.library.storage)
        if bundle and home.device is not None and definition.sharding is None:
            job = job.bundled()
        given = signature.by_name([None if array is None else place for place, array in enumerate(arrays)])
        given |= {state.name: given[state.owner] for state in job.program.stored(Role.STATE)}
        code = _code_for_arguments(signature, inputs, keywords, arguments)
        call = write_call(code, definition, job, home, given, arrays)
        outputs = call.arrays([output.name for output in op.outputs])
        ending(code, call, outputs if len(op.outputs) > 1 else outputs.strip("(, )"))
        return code

    return paths.run_checked(
        (home, *views.items(), signature.sizes(parameters), options), write, inputs, keywords
    )


def examine(signature: Signature, arrays: Sequence[Any]) -> tuple[dict[str, View], Home]:
    """Of the inputs and of `out=`."""
    op, examiner, views = signature.op, Examiner(signature.op.name), {}
    for name, array in signature.by_name(arrays).items():
        role = Role.STATE if name in op.updates else Role.DECLARED
        written = role is Role.STATE or name not in signature.inputs
        views[name] = examiner.view(array, known_as(name, role, written), written)
    return views, examiner.home


def _code_for_arguments(
    signature: Signature, inputs: Sequence[Any], keywords: Mapping[str, Any], arguments: Arguments
) -> Code:
    """The start of a path. It knows a usual value at a glance, and puts others to the signature's check."""
    code, op = Code("inputs, keywords"), signature.op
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
            check = code.name(partial(_or_none, signature.number, parameter))
            code.give_up_if(f"{unusual} and (value := {check}(value)) is None")
            if name in signature.sizing:
                code.give_up_if(f"value != {arguments.parameters[place]}")
            code.guard.append(f"parameter{place} = value")
        elif name in signature.inputs:
            passed.append(signature.inputs[name])
            code.guard.append(f"array{passed[-1]} = value")
        elif value is None or name == "deterministic":
            code.give_up_if(f"value is not {code.name(value)}")
        elif name == "out_dtype":
            check, dtype = (
                code.name(partial(_or_none, signature.dtype)),
                code.name(arguments.options.out_dtype),
            )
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


def _or_none(check: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return check(*arguments)
    except CallError:
        return None
