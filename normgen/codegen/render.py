"""Lays a kernel out as CUDA text."""

import re
from dataclasses import dataclass
from functools import cache

import jinja2

from normgen.resources import TEMPLATES

Lines = list[str]

_INDENTED_BLANKS = re.compile(r"^ +(?=#|$)", re.MULTILINE)  # before a pragma, or on an empty line


@dataclass(frozen=True)
class StepsView:
    """A loop over a block's share of a reduction group."""

    steps: str
    prefetches: bool  # some of it, in shared memory
    pinned: bool
    evicts: bool
    earlier: int  # how many such loops the tile has been through
    persists: bool
    following: str  # the tile to start on its way meanwhile, if any
    body: Lines


@dataclass(frozen=True)
class StageView:
    summary: str
    end: str  # of its blocks, unless no other stage's follow
    persists: bool
    loops_over_tiles: bool  # otherwise each block has one
    divisible: str  # a `Divisible` of gate.cuh if its blocks may do each other's jobs, or else empty
    # C expressions; `steps` is empty if phases have no loop.
    first_tile: str
    workers: str
    tiles: str
    steps: str
    constants: Lines
    prologue: Lines
    prefetch: Lines
    pinned: bool
    evicts: bool
    stagger: str  # a statement that delays some blocks
    loads: Lines
    body: Lines
    epilogue: Lines


@dataclass(frozen=True)
class KernelView:
    name: str
    headers: list[str]
    threads: int
    blocks_per_sm: int
    index: str  # the C type of positions and offsets
    parameters: list[str]
    constants: Lines
    stages: list[StageView]
    exit: str  # a statement, if the kernel belongs to one of two branches
    in_turns: str  # the start of a call, if the grid has fewer blocks than its stages


@cache
def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )


def render(kernel: KernelView) -> str:
    text = environment().get_template("kernel.cu.j2").render(kernel=kernel)
    return _INDENTED_BLANKS.sub("", text)


def render_steps(loop: StepsView) -> Lines:
    return environment().get_template("steps.cu.j2").render(steps=loop).splitlines()


@cache
def headers() -> dict[str, str]:
    """The text of every file that a kernel may include, by name."""
    return {path.name: path.read_text("utf-8") for path in sorted((TEMPLATES / "include").glob("*.cuh"))}
