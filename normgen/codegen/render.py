"""Lays a kernel out as CUDA text."""

from dataclasses import dataclass
from functools import cache

import jinja2

from normgen.resources import TEMPLATES

Lines = list[str]


@dataclass(frozen=True)
class PhaseView:
    before: Lines
    step: Lines  # the body of the loop over a block's share of a slab, if there is one
    after: Lines
    sweep: int  # how many earlier phases have such a loop
    is_last: bool


@dataclass(frozen=True)
class KernelView:
    name: str
    summary: str
    headers: list[str]
    threads: int
    blocks_per_sm: int
    index: str  # the C type of positions and offsets
    parameters: list[str]
    walks: bool
    # C expressions; `steps` is empty if phases have no loop.
    walker: str
    walkers: str
    tiles: str
    steps: str
    constants: Lines
    prologue: Lines
    prefetch: Lines
    pinned: bool
    stagger: str  # a statement that delays some blocks
    loads: Lines
    phases: list[PhaseView]
    epilogue: Lines


@cache
def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )


def render(kernel: KernelView) -> str:
    return environment().get_template("kernel.cu.j2").render(kernel=kernel)


@cache
def headers() -> dict[str, str]:
    """The text of every file that a kernel may include, by name."""
    return {path.name: path.read_text("utf-8") for path in sorted((TEMPLATES / "include").glob("*.cuh"))}
