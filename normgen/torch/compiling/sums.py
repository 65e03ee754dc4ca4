"""Has an op store the sum of two products, where its backward pass would keep both to add them again."""

from contextlib import suppress

from torch.fx import Graph, Node

from normgen.errors import CallError
from normgen.torch.compiling import boundaries
from normgen.torch.compiling.boundaries import Region
from normgen.torch.compiling.effects import is_view
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import bytes_of, count, only_user, tensor_operands
from normgen.torch.compiling.products import adds_bias
from normgen.torch.compiling.regions import RegionFinder
from normgen.torch.compiling.sites import sites_to_weigh
from normgen.torch.compiling.traits import Kind, kind_of, operator_of


def with_stored_sums(graph: Graph, regions: list[Region], finder: RegionFinder) -> list[Region]:
    """Wherever backward then keeps less. The one more write spares backward a read."""
    sums = {region: nodes for region in regions if (nodes := _sums_of_products(region))}
    if not sums:
        return regions
    site_of, leaner = sites_to_weigh(graph, regions, finder.visible), dict[Region, Region]()
    for region, nodes in sums.items():
        with suppress(CallError):
            kept = site_of(region).kept
            keeps_terms = sum(count(node) >= count(nodes[0]) for node in kept) > 1
            other = finder.storing(region, nodes) if keeps_terms else None
            if other and sum(map(bytes_of, site_of(other).kept)) < sum(map(bytes_of, kept)):
                leaner[region] = other
    return [leaner.get(region, region) for region in regions]


def _sums_of_products(region: Region) -> list[Node]:
    """The large ones that it does not store, and whose terms nothing else reads."""
    return [
        node
        for node in region.computing
        if operator_of(node) == "add"
        and node not in region.stored
        and needs_gradient(node)
        and count(node) >= boundaries.LARGE
        and [_is_product(term, node) for term in tensor_operands(node)] == [True, True]
    ]


def _is_product(term: Node, total: Node) -> bool:
    """Attention keeps its result in any case."""
    while only_user(term) and (is_view(term) or adds_bias(term)):
        term = tensor_operands(term)[0]
    is_dropped = kind_of(term) is Kind.PRODUCT and "attention" not in operator_of(term)
    return is_dropped and only_user(term) is not None and count(term) == count(total)
