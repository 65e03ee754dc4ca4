"""Finds the regions of a graph. It asks the translator what an op can do, and knows no pattern."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from normgen.errors import SpecError
from normgen.store.results import remembered
from normgen.torch.compiling.boundaries import LARGE, Region, region_of
from normgen.torch.compiling.definitions import checked, differentiable
from normgen.torch.compiling.effects import Memory, is_view, memory_of
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import count, is_part, tensors_of
from normgen.torch.compiling.passing import pass_inputs_on
from normgen.torch.compiling.phases import connected, deferrable, groups
from normgen.torch.compiling.replay import Formula, Replay
from normgen.torch.compiling.titles import title_of
from normgen.torch.compiling.traits import Kind, kind_of, traits_of
from normgen.torch.translation.refusal import Untranslatable

_log = logging.getLogger("normgen.torch")
_MOST_NODES = 256  # that compute. The time to plan a formula grows faster than its length.
_MOST_READERS = 6  # of one value, whose gradients a backward pass adds itself


@dataclass(frozen=True)
class Refusal:
    reason: str
    done: int | None  # how many members ran before it, unless all did


@dataclass
class RegionFinder:
    """Finds and translates the regions of one graph."""

    visible: Memory
    everywhere: bool  # take regions on the CPU too, and those that are too small to pay
    owns_gradients: bool  # ops may give views, and add the gradients of a value's readers
    on_miss: Callable[[], None]  # called when the caches lack the translation of a region on a GPU
    left: dict[Node, str] = field(default_factory=dict)  # with the reason
    _symbolic: dict[str, Formula | Refusal] = field(default_factory=dict)

    def find(self, nodes: Sequence[Node], effects: Mapping[Node, list[Node]]) -> list[Region]:
        """In one segment."""
        taken = set(filter(self._takes, nodes))
        found, phases = groups(nodes, taken, effects)
        for group in found if self.owns_gradients else ():
            pass_inputs_on(group, taken, phases, self.visible)
        readers = {node: group[0] for group in found for node in group if not is_view(node)}
        return [region for group in found for region in self._settle(group, readers)]

    def storing(self, region: Region, nodes: Sequence[Node]) -> Region | None:
        """The same region, which stores these members too."""
        other = replace(region, stored=sorted([*region.stored, *nodes]))
        return replace(other, formula=found) if isinstance(found := self._translate(other), Formula) else None

    def _takes(self, node: Node) -> bool:
        on_gpu = all(tensor.is_cuda for tensor in tensors_of(node))
        on_cpu = all(tensor.is_cpu for tensor in tensors_of(node))
        return kind_of(node) is Kind.FUSIBLE and count(node) > 0 and (on_gpu or (on_cpu and self.everywhere))

    def _settle(self, nodes: Sequence[Node], readers: Mapping[Node, Node]) -> list[Region]:
        """A node that the translator refuses among the others splits their region, and does not lose it."""
        region = region_of(nodes, self.visible, self.owns_gradients)
        if region is None or not region.subgraph.inputs:
            return []
        if not (region.outputs or len(region.computing) > 1):  # PyTorch does a lone write as fast
            return []
        if not (self.everywhere or region.size >= LARGE or _spares_the_host(region)):
            self.left |= dict.fromkeys(region.computing, "it is too small to pay")
            return []
        if len(region.computing) > _MOST_NODES:
            culprit, reason = region.computing[_MOST_NODES], "it is too long"
            early = [node for node in nodes if node < culprit]
        else:
            region = self._with_repeats(region, readers)
            if isinstance(found := self._translate(region), Formula):
                return [replace(region, formula=found)]
            culprit, reason = self._culprit(region, found), found.reason
            late = _descendants(culprit, nodes)
            early = [node for node in nodes if node not in late]
        _log.debug("a region is divided at `%s`, because %s", culprit.name, reason)
        parts = self._parts(nodes, early, culprit, reason)
        return [
            region for part in parts for group in connected(part) for region in self._settle(group, readers)
        ]

    def _parts(
        self, nodes: Sequence[Node], early: list[Node], culprit: Node, reason: str
    ) -> list[list[Node]]:
        late = sorted(set(nodes).difference(early))
        if is_view(culprit) or not early:
            if not is_view(culprit):
                self.left[culprit] = reason
            kept = [of for of in late if of is not culprit and not (is_part(of) and of.args[0] is culprit)]
            return [early, kept]
        # Casts and views go with their readers, so that no widened copy is stored.
        light = [node for node in early if is_view(node) or traits_of(node).operators == ("to",)]
        moved = {
            node for nodes in deferrable(early, set(nodes), set(early).difference(light)) for node in nodes
        }
        if len(moved) == len(early):
            moved.clear()
        return [[node for node in early if node not in moved], sorted([*moved, *late])]

    def _culprit(self, region: Region, refusal: Refusal) -> Node:
        """The first member with which the translation fails."""
        members = region.members

        def fails_through(place: int) -> bool:
            start = region_of(members[: place + 1], self.visible, gives_views=False)
            return (
                start is not None
                and bool(start.subgraph.inputs)
                and isinstance(self._translate(start), Refusal)
            )

        place = refusal.done
        if place is None:
            place = bisect_left(range(len(members) - 1), True, key=fails_through)
        return members[place].all_input_nodes[0] if is_part(members[place]) else members[place]

    def _with_repeats(self, region: Region, readers: Mapping[Node, Node]) -> Region:
        if not self.owns_gradients:
            return region
        repeated = []
        for node in (*region.stored, *region.views):
            if needs_gradient(node) and not memory_of([node]) & self.visible:
                others = {
                    readers.get(user, user) for user in node.users if user not in region.subgraph.members
                }
                repeated += [node] * (min(len(others), _MOST_READERS) - 1)
        return replace(region, repeated=repeated)

    def _translate(self, region: Region) -> Formula | Refusal:
        found = self._formula(region)
        if isinstance(found, Formula) and _drops_gradient(region, found):
            return Refusal("PyTorch gives a gradient there, such as zeros, and an op would give none", None)
        return found

    def _formula(self, region: Region) -> Formula | Refusal:
        subgraph = region.subgraph
        outputs = [(subgraph.places[of.node], of.has_gradient, of.is_stored) for of in region.outputs]
        key = f"{subgraph.key} {outputs}"

        def translate() -> Formula | Refusal:
            if tensors_of(region.members[0])[0].is_cuda:
                self.on_miss()
            return _translated(region)

        if not subgraph.is_symbolic:
            return remembered("translations", key, translate)
        if key not in self._symbolic:  # its guards belong to this graph
            self._symbolic[key] = _translated(region)
        return self._symbolic[key]


def _spares_the_host(region: Region) -> bool:
    """An op takes the host longer than one of PyTorch's operators, and with a node in autograd than two."""
    operators = sum(len(traits_of(node).operators) for node in region.computing)
    return operators > (2 if any(map(needs_gradient, region.stored)) else 1)


def _drops_gradient(region: Region, formula: Formula) -> bool:
    """As after `floor`, or for a part that is joined and then cut off. An optimizer acts on zeros too."""
    if not any(region.reached):
        return False
    operands = {region.subgraph.inputs[place] for place in formula.inputs}
    pairs = zip(region.reached, differentiable(formula.text), strict=True)
    return any(inputs and not (has_gradient and inputs <= operands) for inputs, has_gradient in pairs)


def _translated(region: Region) -> Formula | Refusal:
    replay = Replay(region.subgraph, region.outputs)
    try:
        replay.run()
    except Untranslatable as reason:
        return Refusal(str(reason).splitlines()[0], len(replay.done))
    try:
        formula = replay.formula(title_of(region.members))
        _check(formula.text)
        replay.guard_sizes()
    except Exception as reason:  # PyTorch can run what the translator fails on
        return Refusal(" ".join(str(reason).splitlines()[:2]), None)
    return formula


def _check(text: str) -> None:
    try:
        checked(text)
    except SpecError as error:
        raise Untranslatable(f"the language refuses its formula: {error}") from None


def _descendants(first: Node, nodes: Sequence[Node]) -> set[Node]:
    found = {first}
    for node in nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
