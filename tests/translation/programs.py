"""Random PyTorch programs, and inputs for them."""

import random

import torch

from normgen.torch.translation.assumptions import INTEGERS, REALS
from tests.translation.steps import STEPS, Settings


class Maker:
    """Makes the inputs of one call. Each is dense, unless `strides` mixes the orders and leaves gaps."""

    def __init__(self, seed, dtypes=None, strides=False, adjust=None):
        self.chance, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self._dtypes, self._strides, self._adjust = dtypes, strides, adjust

    def __call__(self, shape, dtype):
        dtype = self._dtypes(dtype, self.chance) if self._dtypes else dtype
        values = torch.randn(list(shape), generator=self.generator)
        if dtype in INTEGERS:
            values = (values * 40).round().long()
        tensor = values > 0 if dtype is torch.bool else values.to(dtype)
        tensor = self._adjust(tensor, self.generator) if self._adjust else tensor
        return self._laid_out(tensor).requires_grad_(dtype.is_floating_point)

    def positions(self, shape, limit, negative=False):
        ids = torch.randint(-limit * negative, max(limit, 1), list(shape), generator=self.generator)
        return self._laid_out(
            ids.to(
                self._dtypes(ids.dtype, self.chance)
                if self._dtypes and self.chance.random() < 0.3
                else ids.dtype
            )
        )

    def distinct(self, count, limit):
        return torch.randperm(limit, generator=self.generator)[:count].clone()

    def _laid_out(self, tensor):
        if not (self._strides and tensor.dim()):
            return tensor
        order = self.chance.sample(range(tensor.dim()), tensor.dim())
        gap = self.chance.choice((1, 1, 2))
        memory = tensor.permute(order).repeat_interleave(gap, -1).contiguous()[..., ::gap]
        return memory.permute([order.index(dim) for dim in range(tensor.dim())]).detach()


class Program:
    def __init__(self):
        self.steps = []  # each with its settings

    def __call__(self, x, *others):
        others = iter(others)
        return self._run(x, lambda make: next(others))

    def inputs(self, maker, shape, dtype):
        """Made as the steps ask for them, so that they fit. Raises what the program raises."""
        made = [maker(shape, dtype)]

        def take(make):
            made.append(make(maker))
            return made[-1].detach().clone()

        return made, self._run(made[0].detach().clone(), take)

    def _run(self, x, take):
        values = [x]
        for number, (step, settings) in enumerate(self.steps):
            settings.take, settings.earlier = take, values[number // 2]
            values.append(step(values[-1], settings))
        return (values[-1], values[-2]) if len(values) % 2 == 0 and len(values) > 2 else (values[-1],)

    def extend(self, step, chance, shape, dtype):
        """Adds the step with the first of a few settings under which it runs, if there are such."""
        rank = self.inputs(Maker(0), shape, dtype)[1][0].dim()
        for _ in range(4):
            self.steps.append((step, Settings(chance, rank)))
            try:
                last = self.inputs(Maker(0), shape, dtype)[1][0]
                if last.dim() and 0 < last.numel() < 4000:
                    return True
            except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, NotImplementedError):
                pass
            self.steps.pop()
        return False


def random_program(seed):
    """A program, and the shape and dtype of its first input. Successive seeds give each step a turn."""
    chance = random.Random(seed)
    while True:
        shape = [
            chance.choice((1, 2, 3, 4, 4, 6, 6, 8, 8, 12)) for _ in range(chance.choice((2, 2, 3, 3, 4)))
        ]
        dtype = chance.choice([torch.float32] * 8 + [*REALS, *INTEGERS, torch.bool])
        steps = [STEPS[seed % len(STEPS)], *chance.choices(STEPS, k=chance.randrange(5))]
        chance.shuffle(steps)
        program = Program()
        if STEPS[seed % len(STEPS)] in [step for step in steps if program.extend(step, chance, shape, dtype)]:
            return program, shape, dtype
