"""Random programs, called at other sizes, dtypes, strides and values. Each call agrees or raises."""

import os
import random
from collections import Counter
from contextlib import suppress

import pytest
import torch

from normgen.torch.translation.assumptions import family
from normgen.torch.translation.runs import TensorFacts, TracedCode
from tests.offload.support import DEVICE
from tests.translation.programs import Maker, random_program
from tests.translation.steps import STEPS
from tests.translation.support import (
    AGREED,
    ALL_RULES,
    REFUSED,
    noting_rules,
    traced,
    verdict,
    with_special_values,
)

CASES = int(os.environ.get("NORMGEN_FUZZ_CASES", 150))
START, BATCH = int(os.environ.get("NORMGEN_FUZZ_START", 0)), 50
SEEDS = range(START, START + CASES)


def calls(seed, shape):
    """Each has a name, a maker of inputs, and the first input's shape."""
    chance = random.Random(seed)
    larger = [size * chance.choice((1, 2, 2, 3)) if size > 1 else 1 for size in shape]
    odd = [chance.choice((size, size, size + 1, 1, 5)) for size in shape]
    if chance.random() < 0.3:
        odd[chance.randrange(len(odd))] = 0
    shared = {kind: chance.choice(kind) for kind in (family(torch.float32), family(torch.int64))}

    def alike(dtype, _):
        return shared.get(family(dtype), dtype)

    def mixed(dtype, chance):
        return chance.choice(family(dtype))

    yield "example", None, shape
    yield "larger", Maker(seed, strides=chance.random() < 0.5), larger
    yield "odd", Maker(seed), odd if chance.random() < 0.8 else chance.choice(([2, *shape], shape[1:]))
    yield "dtype", Maker(seed, alike, adjust=chance.choice((None, with_special_values))), shape
    yield "mixed", Maker(seed, mixed, strides=True), shape
    yield "special", Maker(seed, adjust=with_special_values), shape


def inputs_for(program, maker, shape, dtype):
    """None if the program itself raises on them."""
    with suppress(Exception):
        return program.inputs(maker, shape, dtype)[0]


def check(seed):
    program, shape, dtype = random_program(seed)
    example = inputs_for(program, Maker(seed, strides=seed % 5 == 0), shape, dtype)
    example = example or program.inputs(Maker(0), shape, dtype)[0]
    if (op := traced(program, example, DEVICE)) is None:
        return ["not traced"]
    verdicts = ["traced"]
    for name, maker, other in calls(seed, shape):
        if (inputs := example if name == "example" else inputs_for(program, maker, other, dtype)) is None:
            continue
        try:
            verdicts.append(verdict(op, program, inputs, DEVICE))
            assert (name, verdicts[-1]) != ("example", REFUSED), "an op refuses its own example"
        except Exception as error:
            error.add_note(f"seed {seed}, in the call `{name}`")
            raise
    return verdicts


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_a_call_agrees_with_the_code_or_raises(first):
    seeds = range(first, min(first + BATCH, SEEDS.stop))
    verdicts = Counter(each for seed in seeds for each in check(seed))
    print(dict(verdicts))
    assert len(seeds) < 20 or (
        verdicts["traced"] > 0.7 * len(seeds) and verdicts[AGREED] > 3 * verdicts[REFUSED]
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_programs_use_every_rule():
    missing = set(ALL_RULES)
    for seed in range(4 * len(STEPS)):
        program, shape, dtype = random_program(seed)
        inputs = program.inputs(Maker(0), shape, dtype)[0]
        with noting_rules() as used:
            if (
                TracedCode(program, "program", inputs)
                .run([TensorFacts.of("x", each) for each in inputs])
                .case.text
            ):
                missing -= used
        if not missing:
            break
    assert not missing
