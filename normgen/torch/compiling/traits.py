"""What each node of a graph does, found by running it on fake tensors and by asking the translator."""

from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from normgen.store.results import remembered
from normgen.torch.compiling.modes import modes_of, needs_gradient
from normgen.torch.compiling.nodes import (
    SYMBOLS,
    count,
    example,
    is_ordinary,
    is_part,
    is_tuple,
    meta_like,
    name_of,
    path_of,
    tensor_operands,
    tensors_of,
)
from normgen.torch.compiling.replay import Replay
from normgen.torch.compiling.subgraph import Subgraph
from normgen.torch.private import (
    TorchDispatchMode,
    arguments_of,
    tree_leaves,
    without_dispatch_modes,
)
from normgen.torch.translation.memory import storage
from normgen.torch.translation.private import FakeTensorMode, below_autograd, fake_of
from normgen.torch.translation.refusal import Untranslatable

TRAITS = "normgen.traits"
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
# The operators that PyTorch runs on tensor cores, and for which autocast narrows every operand.
_PRODUCTS = {
    *CONVOLUTIONS,
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"),
}
_SHORT_SUM = 4  # terms for each element of a product; up to here it is bound by memory without tensor cores
_REREAD = 1.5


class Kind(Enum):
    NUMBER = "number"  # an input of the graph, or arithmetic on sizes
    FUSIBLE = "fusible"  # an op can do it
    PRODUCT = "product"  # a matrix product, a convolution or attention
    OPAQUE = "opaque"  # PyTorch must run it, and its effects are known
    FOREIGN = "foreign"  # it may do anything, so nothing moves past it


class Traits(NamedTuple):
    kind: Kind
    refusal: str = ""  # why no op can do it
    operators: tuple[str, ...] = ()  # of ATen, in order
    written: tuple[int, ...] = ()  # by their places among the node's tensor operands
    statistics: tuple[int, ...] = ()  # those of them that are a norm's running statistics
    returns_operand: bool = False  # the very tensor that is its first operand
    overwrites_whole: bool = False  # every element of that operand
    has_window: bool = False  # it reads each element of an operand several times


def traits_of(node: Node) -> Traits:
    if TRAITS not in node.meta:
        node.meta[TRAITS] = _traits(node)
    return node.meta[TRAITS]


def kind_of(node: Node) -> Kind:
    return traits_of(node).kind


def written_by(node: Node) -> list[Node]:
    """A foreign node may write to all that it gets."""
    operands = tensor_operands(node)
    if kind_of(node) is Kind.FOREIGN:
        return [] if node.op == "output" else operands
    return [operands[place] for place in traits_of(node).written]


def writes_state(node: Node) -> bool:
    """Whether a write to its first operand would go to an input of the graph, and involve no gradient."""
    operands = tensor_operands(node)
    is_input = bool(operands) and node.args[:1] == (operands[0],) and operands[0].op == "placeholder"
    return is_input and not node.users and not any(needs_gradient(operand, node) for operand in operands)


def operator_of(node: Node) -> str:
    """The last of ATen's that it runs."""
    return "".join(traits_of(node).operators[-1:])


def _traits(node: Node) -> Traits:
    value, operands = example(node), tensor_operands(node)
    if node.op in ("placeholder", "get_attr"):
        return Traits(Kind.NUMBER)
    if is_part(node):
        return Traits(Kind.FUSIBLE if kind_of(operands[0]) is Kind.FUSIBLE else Kind.OPAQUE)
    if not path_of(node):
        return Traits(Kind.FOREIGN, "it is no operator of PyTorch")
    if isinstance(value, (*SYMBOLS, int, float, torch.Size)) and not operands:
        return Traits(Kind.NUMBER)
    tensors = [tensor for of in (node, *operands) for tensor in tensors_of(of)]
    gives_tensors = bool(tensors_of(node)) or name_of(node) == "setitem"
    if not gives_tensors or not all(map(is_ordinary, tensors)) or any(map(is_tuple, operands)):
        return Traits(Kind.FOREIGN, "it gives no tensor, or works on one that is not plain or of known size")
    if any(example(of) is None for of in node.all_input_nodes):
        return Traits(Kind.FOREIGN, "an operand is neither a tensor nor a number")
    subgraph = Subgraph([node])
    return remembered("traits", f"{subgraph.key} {writes_state(node)}", partial(_examine, subgraph))


class _Observer(TorchDispatchMode):
    """Notes the operators that run, and the tensors that they write."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []
        self.written: list[Tensor] = []
        self.statistics: list[Tensor] = []
        self.is_foreign = self.drops_nothing = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, declared = kwargs or {}, arguments_of(func)
        if func.namespace == "prim":
            return func(*args, **kwargs)
        named = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        if named.keys() == {"input", "p", "train"} or named.keys() == {"self", "p", "train"}:
            self.drops_nothing = not (named["p"] and named["train"])
            if self.drops_nothing:  # it returns its operand, though a fake tensor's dropout gives a copy
                return args[0]
        self.operators.append(func.overloadpacket.__name__)
        self.is_foreign |= func.namespace != "aten" or torch.Tag.inplace_view in func.tags
        is_training = named.get("training", named.get("use_input_stats", True))
        for each in declared:
            tensors = list(filter(torch.is_tensor, tree_leaves(named.get(each.name))))
            if each.alias_info is not None and each.alias_info.is_write:
                self.written += tensors
            elif each.name.startswith("running_") and is_training:  # no schema says that these are written
                self.statistics += tensors
        return func(*args, **kwargs)


def _examine(subgraph: Subgraph) -> Traits:
    (node,) = subgraph.members
    try:
        traits = _observe(subgraph)
    except Exception as error:
        return Traits(Kind.FOREIGN, f"it does not run on its examples: {error}".splitlines()[0])
    if traits.kind is not Kind.OPAQUE:
        return traits
    is_product = any(name in _PRODUCTS for name in traits.operators[-1:])
    is_product &= all(name == "to" for name in traits.operators[:-1])
    try:
        work = _work(subgraph, traits)
    except Untranslatable as reason:
        kind = Kind.PRODUCT if is_product else Kind.OPAQUE if traits.operators else Kind.FOREIGN
        return traits._replace(kind=kind, refusal=str(reason).splitlines()[0])
    if is_product and work > _SHORT_SUM * count(node):
        return traits._replace(kind=Kind.PRODUCT)
    largest = max(map(count, [node, *subgraph.inputs]))
    return traits._replace(kind=Kind.FUSIBLE, has_window=work > _REREAD * largest)


def _observe(subgraph: Subgraph) -> Traits:
    (node,), observer, mode = subgraph.members, _Observer(), FakeTensorMode()
    with modes_of(node).for_replay(), without_dispatch_modes():
        examples = map(example, subgraph.inputs)
        fakes = [fake_of(mode, meta_like(tensor), tensor.device, False) for tensor in examples]
        with below_autograd(), mode, observer:
            values = subgraph.run(fakes, lambda symbol: symbol.node.hint)
    if observer.is_foreign:
        return Traits(Kind.FOREIGN, "it changes a tensor's shape in place, or runs an operator of a library")
    if observer.drops_nothing and not observer.operators:
        return Traits(Kind.FUSIBLE, returns_operand=True)
    operands = [values[operand] for operand in tensor_operands(node)]

    def places(tensors: list[Tensor]) -> tuple[int, ...]:
        storages = set(map(storage, tensors))
        return tuple(place for place, operand in enumerate(operands) if storage(operand) in storages)

    returns_operand = bool(operands) and values[node] is operands[0]
    has_positions = any(not of.is_floating_point() and of.dtype is not torch.bool for of in operands[1:])
    return Traits(
        Kind.OPAQUE,
        operators=tuple(observer.operators),
        written=places(observer.written + observer.statistics),
        statistics=places(observer.statistics),
        returns_operand=returns_operand,
        overwrites_whole=returns_operand and places(observer.written) == (0,) and not has_positions,
    )


def _work(subgraph: Subgraph, traits: Traits) -> int:
    """Raises Untranslatable unless an op can do what the node does."""
    (node,) = subgraph.members
    if traits.written != traits.statistics and not (traits.returns_operand and writes_state(node)):
        raise Untranslatable("it writes in place to a tensor that others can see")
    if len({tensor.device for of in (node, *subgraph.inputs) for tensor in tensors_of(of)}) > 1:
        raise Untranslatable("its tensors are on several devices")
    if node.kwargs.get("requires_grad") or node.kwargs.get("pin_memory"):
        raise Untranslatable("it makes a leaf that needs a gradient, or pins memory")
    replay = Replay(subgraph)
    replay.run()
    work = 0 if traits.written != traits.statistics else replay.work()
    replay.conditions()
    return work
