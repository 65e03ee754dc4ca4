"""The kinds of tensor that models have: their axes, sizes and memory orders, drawn at random."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from random import Random

from benchmarks.rows.row import CHANNELS_LAST

Slot = tuple[str, ...]  # the axes at one position of a shape

_WIDTHS = [256, 300, 384, 512, 768, 1001, 1024, 1152, 2048, 2880, 4096, 5120, 7168]
_VOCABULARIES = [1000, 10000, 32000, 50257, 128256]
_CHANNELS = [3, 24, 32, 64, 67, 96, 128, 256, 320, 512]
_SIDES = [7, 14, 28, 32, 55, 56, 64, 112]
# Of the largest tensor. One case in ten is as small as a step of decoding.
ELEMENTS = (2**18, *(2**23, 2**24, 2**25) * 3)


@dataclass(frozen=True)
class Scene:
    """The first axis is a batch, whose size is left to `draw`, unless `batch` names another."""

    sizes: dict[str, int]
    slots: list[Slot]
    slabs: list[str]  # the axes that a statistic is usually over, a letter each
    order: tuple[int, ...] = ()  # of the slots in memory
    batch: str = "T"
    indexed: bool = False  # the last axis is a row of a table, and the others are the shape of its ids


def _tokens(random: Random) -> Scene:
    return Scene({"D": random.choice(_WIDTHS)}, [("T",), ("D",)], ["D", "D", "D", "T"])


def _logits(random: Random) -> Scene:
    return Scene({"V": random.choice(_VOCABULARIES)}, [("T",), ("V",)], ["V"])


def _sequences(random: Random) -> Scene:
    sizes = {"S": random.choice([77, 197, 512, 1500, 2048]), "D": random.choice(_WIDTHS[:8])}
    order = random.choice([(), (), (0, 2, 1), (1, 0, 2)])
    return Scene(sizes, [("T",), ("S",), ("D",)], ["D", "D", "S", "SD", "TS"], order)


def _heads(random: Random) -> Scene:
    sizes = {"H": random.choice([8, 12, 32]), "P": 2, "F": random.choice([32, 40, 64])}
    pairs = random.choice([("P", "F"), ("F", "P")])
    return Scene(sizes, [("T",), ("H",), pairs], ["PF", "PF", "HPF", "H"])


def _blocks(random: Random) -> Scene:
    block = random.choice([2, 4, 16, 32, 128])
    sizes = {"G": random.choice([1024, 2048, 4096, 7168]) // block, "K": block}
    return Scene(sizes, [("T",), random.choice([("G", "K"), ("G", "K"), ("K", "G")])], ["K", "GK", "GK", "G"])


def _images(random: Random) -> Scene:
    side = random.choice(_SIDES)
    sizes, order = {"C": random.choice(_CHANNELS), "H": side, "W": side}, random.choice([(), CHANNELS_LAST])
    return Scene(sizes, [("N",), ("C",), ("H",), ("W",)], ["NHW", "HW", "C", "CHW"], order, "N")


def _groups(random: Random) -> Scene:
    side = random.choice(_SIDES[1:])
    sizes = {"G": random.choice([8, 32]), "K": random.choice([2, 4, 10, 16]), "H": side, "W": side}
    slots = [("N",), ("G", "K"), ("H",), ("W",)]
    return Scene(sizes, slots, ["KHW", "KHW", "K", "HW", "GK"], random.choice([(), CHANNELS_LAST]), "N")


def _stacks(random: Random) -> Scene:
    sizes = {"L": random.choice([2, 3, 4, 12, 24]), "D": random.choice(_WIDTHS[:9])}
    slots = random.choice([[("L",), ("T",), ("D",)], [("T",), ("L",), ("D",)]])
    return Scene(sizes, slots, ["L", "D"])


def _small_matrices(random: Random) -> Scene:
    sizes = {"I": random.choice([3, 4, 8, 64]), "J": random.choice([3, 4, 8, 9])}
    return Scene(sizes, [("T",), ("I",), ("J",)], ["I", "J", "J", "IJ"])


def _picked_rows(random: Random) -> Scene:
    return Scene({"D": random.choice([16, 64, 128, *_WIDTHS[:9]])}, [("T",), ("D",)], ["D"], indexed=True)


def _bags(random: Random) -> Scene:
    sizes = {"K": random.choice([2, 4, 8, 20, 50]), "D": random.choice([32, 128, 300, 768, 2048, 4096])}
    return Scene(sizes, [("T",), ("K",), ("D",)], ["K", "K", "D"], indexed=True)


_KINDS = [_tokens, _tokens, _logits, _sequences, _heads, _blocks, _images, _images, _groups, _stacks]
_KINDS += [_small_matrices, _picked_rows, _bags]


def draw(random: Random, elements: Sequence[int]) -> Scene:
    scene = random.choice(_KINDS)(random)
    count = max(2, random.choice(elements) // prod(scene.sizes.values()))
    # Most batches are round numbers.
    scene.sizes[scene.batch] = count - count % 8 if count > 16 and random.random() < 0.8 else count
    return scene
