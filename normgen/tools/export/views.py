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
    bytes: str
    written: bool


@dataclass(frozen=True)
class InPlace:
    written: Pointer
    read: Pointer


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
    conditions: list[str]  # on the sizes; those that rule out an overflow come first
    workspace_bytes: str
    kernels: list[str]  # their text, less the includes
    steps: list[LaunchView]


@dataclass(frozen=True)
class LauncherView:
    name: str
    pass_name: str
    calls: list[str]  # as `build` lines have them
    archs: list[int]
    parameters: list[CParameter]
    sizes: list[str]
    derived: dict[str, str]  # the sizes that follow from those
    probabilities: list[str]  # the parameters that must lie from 0 to 1
    pointers: list[Pointer]  # all but the workspace
    in_place: list[InPlace]
    plans: list[PlanView]


@dataclass(frozen=True)
class OpView:
    name: str  # of its two files
    text: list[str]
    headers: list[str]
    launchers: list[LauncherView]
