"""What the templates are given. Every string is C."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CParameter:
    type: str
    name: str
    note: str = ""


@dataclass(frozen=True)
class Pointer:
    name: str
    sizes: list[str]  # outermost first
    strides: list[str]  # the parameters of a strided launcher
    bits: int  # of an element
    written: bool


@dataclass(frozen=True)
class InPlace:
    written: Pointer
    read: Pointer
    refusing: list[int]  # the numbers of the slow plans, for any strides, that cannot run so


@dataclass(frozen=True)
class LaunchView:
    kernel: str
    blocks: str
    threads: int
    shared_bytes: int
    arguments: list[str]


@dataclass(frozen=True)
class PlanView:
    arch: int
    size_conditions: list[str]  # in both lists, those that rule out an overflow come first
    stride_conditions: list[str]
    workspace_bytes: str
    kernels: list[str]  # their text, less the includes
    steps: list[LaunchView]


@dataclass(frozen=True)
class FunctionView:
    """A public function of a launcher."""

    name: str
    parameters: list[CParameter]
    strides: list[str]  # empty for arrays with no gaps
    in_place: list[InPlace]


@dataclass(frozen=True)
class LauncherView:
    name: str
    pass_name: str
    calls: list[str]  # as `build` lines have them
    archs: list[int]
    parameters: list[CParameter]  # all but the strides
    sizes: list[str]
    derived: dict[str, str]  # the sizes that follow from those
    probabilities: list[str]  # the parameters that must lie from 0 to 1
    arrays: list[Pointer]
    reports_bad_index: bool
    functions: list[FunctionView]
    plans: list[PlanView]


@dataclass(frozen=True)
class OpView:
    name: str  # of its two files
    text: list[str]
    headers: list[str]
    launchers: list[LauncherView]
