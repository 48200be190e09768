"""Questions about one node of an ATen graph, and the making of a new one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from fxfuse.host import dispatch, partitioner, schemas
from fxfuse.ir.ops import POINTWISE
from fxfuse.ir.value import QUANTISED
from fxfuse.patterns.sizes import is_contiguous, product, shape_of

CAST = "prims.convert_element_type"
MATMULS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm")
GROUPED_MM = "aten._grouped_mm"
SEEDS = (*MATMULS, "aten._scaled_mm", "aten._int_mm", GROUPED_MM)  # all that a region can start from
SLICES = ("aten.slice", "aten.select", "aten.split", "aten.split_with_sizes", "aten.unbind")
PUTS = ("aten.index_put", "aten._unsafe_index_put")
FILLS = {"aten.full": "fill_value", "aten.scalar_tensor": "s"}  # with the name of the argument that fills
TABLE = {target: op for op in POINTWISE.values() for target in op.targets.split()}

_RESHAPES = ("aten.reshape", "aten.view", "aten._unsafe_view", "aten.squeeze", "aten.unsqueeze")
_COPIES = ("aten.clone", "aten.alias", "aten.detach")
_MAYBE_VIEWS = {*_RESHAPES, *_COPIES, "aten.permute", "aten.expand", "aten.slice", "aten.select", "aten.as_strided"}


def name(node: fx.Node) -> str:
    """The operator without its overload, such as "aten.add". For anything else, a word that describes the node."""
    return _name_of(node.target) if node.op == "call_function" else node.op


@functools.lru_cache(maxsize=4096)  # matching asks this hundreds of times for each layer
def _name_of(target: Any) -> str:
    packet = getattr(target, "overloadpacket", None)
    return str(packet) if packet is not None else getattr(target, "__name__", str(target))


def arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of an ATen call by its name in the schema, defaults included."""
    parameters = schemas.parameters(node.target)
    return {**parameters, **dict(zip(parameters, node.args, strict=False)), **node.kwargs}


def source(node: fx.Node) -> fx.Node:
    """The first argument."""
    first = node.args[0]
    assert isinstance(first, fx.Node)
    return first


def operands(seed: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The two matrices that a node of SEEDS multiplies."""
    left, right = seed.args[int("beta" in arguments(seed)) :][:2]
    assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
    return left, right


def emit(origin: fx.Node, inherit: Container[str], target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call at the graph's insertion point, with a fake result and these keys of `origin`'s metadata."""
    with dispatch.fake_tensors(origin.meta["val"]):
        example = target(*fx.map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
    node = origin.graph.call_function(target, args, kwargs)
    node.meta.update({key: value for key, value in origin.meta.items() if key in inherit}, val=example)
    return node


def emit_beside(origin: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """As `emit`, with all of the origin's tags. The partitioner tells the halves of a joint graph apart by them."""
    return emit(origin, origin.meta.keys() - {"tensor_meta"}, target, *args, **kwargs)


def emit_length(origin: fx.Node, vector: fx.Node) -> int | fx.Node:
    """A vector's length, as an argument for `emit_beside`."""
    (length,) = shape_of(vector)
    return length if isinstance(length, int) else emit_beside(origin, torch.ops.aten.sym_size.int, vector, 0)


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def dtype_of(node: fx.Node) -> torch.dtype:
    dtype: torch.dtype = node.meta["val"].dtype
    return dtype


def fill_of(node: object) -> float | None:
    """The number in every element, if the node makes a constant tensor."""
    number = arguments(node)[FILLS[name(node)]] if isinstance(node, fx.Node) and name(node) in FILLS else None
    return number if isinstance(number, int | float) else None


def is_view(node: fx.Node) -> bool:
    """Whether the node holds all the elements of its first argument, and no others. A copy counts."""
    if name(node) not in _MAYBE_VIEWS or not is_tensor(node) or not node.args or not is_tensor(node.args[0]):
        return False
    if name(node) == "aten.slice":
        return shape_of(node) == shape_of(source(node))
    if name(node) == "aten.select":
        return bool(shape_of(source(node))[arguments(node)["dim"]] == 1)
    if name(node) == "aten.as_strided":
        return _only_reshapes(node)
    return dtype_of(node) == dtype_of(source(node))  # aten.view also reinterprets bits


def _only_reshapes(as_strided: fx.Node) -> bool:
    """Whether it reads, in order, all the memory of a contiguous tensor that an op has just made."""
    base = source(as_strided)
    fresh = is_pointwise(base) or name(base) == "aten.clone"
    whole = not arguments(as_strided)["storage_offset"] and product(shape_of(base)) == product(shape_of(as_strided))
    return fresh and whole and is_contiguous(base) and is_contiguous(as_strided)


def reshaped(node: fx.Node) -> fx.Node | None:
    """The tensor whose elements this node holds, all of them and in the same order."""
    if name(node) in ("aten.slice_scatter", "aten.select_scatter"):
        part: fx.Node = arguments(node)["src"]
        return part if product(shape_of(part)) == product(shape_of(node)) else None
    if not is_view(node) or name(node) == "aten.permute":
        return None
    repeats = name(node) == "aten.expand" and product(shape_of(node)) != product(shape_of(source(node)))
    return None if repeats else source(node)


def one_hot(node: fx.Node) -> tuple[fx.Node, fx.Node | float] | None:
    """If the node is zero but for one element in each row, as a gather's gradient is: their index, and their value."""
    if name(node) not in ("aten.scatter", "aten.scatter_add") or "reduce" in (named := arguments(node)):
        return None
    shape, found = shape_of(node), (named["index"], named["src" if "src" in named else "value"])
    columns = all(shape_of(x) == (*shape[:-1], 1) if is_tensor(x) else not isinstance(x, fx.Node) for x in found)
    return found if columns and fill_of(named["self"]) == 0 and named["dim"] in (-1, len(shape) - 1) else None


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_part(node: fx.Node) -> bool:
    """Whether it is a view, a slice or an item of its first argument."""
    return is_view(node) or is_item(node) or name(node) in SLICES


def is_pointwise(node: fx.Node) -> bool:
    return name(node) in TABLE or name(node) == CAST


def has_pointwise_tag(node: fx.Node) -> bool:
    """Whether PyTorch calls it pointwise, be it in our table or not."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_stepped(node: fx.Node) -> bool:
    """Whether it rounds so coarsely that our result and Inductor's may be a whole step apart, as a scale of 2ⁿ may."""
    return name(node) in ("aten.floor", "aten.ceil", "aten.round") or (
        name(node) == CAST and dtype_of(node) in QUANTISED
    )


def is_product(node: fx.Node) -> bool:
    """Whether it is a matmul, a convolution or attention, forward or backward, or one of our own ops."""
    others = "aten.convolution", "aten._scaled_dot_product", "fxfuse."
    return name(node).startswith((*SEEDS, *others))


def under_views(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = source(node)
    return node


def readers(node: fx.Node, among: Container[fx.Node] = ()) -> Iterator[fx.Node]:
    """The nodes that use a tensor, directly or through views and slices. Those in `among` are not looked through."""
    stack = list(node.users)
    while stack:
        user = stack.pop()
        if user not in among and is_part(user):
            stack.extend(user.users)
        else:
            yield user


def fuses_producers(node: fx.Node) -> bool:
    """Whether Inductor would compute a pointwise operand inside this node's kernel, with no buffer between them."""
    return is_pointwise(node) or name(node) in _FUSING or has_pointwise_tag(node)


_FUSING = {
    *(f"aten.{op}" for op in ("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "var_mean")),
    *(f"aten.{op}" for op in ("any", "prod", "cat", "gather", "constant_pad_nd", "avg_pool2d", "cumsum", "glu")),
}


def mutates(node: fx.Node) -> bool:
    return schemas.is_mutation(node)


def is_overwritten(node: fx.Node) -> bool:
    """Whether the graph changes this tensor in place, so that a backward cannot read it instead of a copy."""
    while is_part(node) or name(node) == "aten.as_strided":
        node = source(node)
    return any(mutates(user) and user.args[0] is node for user in node.users)


def has_effect(node: fx.Node) -> bool:
    """Whether the node must keep its place among its like: it draws random numbers, or talks to other ranks."""
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        # These two are pure functions of a seed that is among their arguments.
        return name(node) not in ("prims.inductor_random", "prims.inductor_randint")
    return "c10d" in name(node) or schemas.is_higher_order(node.target)


def descendants(roots: Iterable[fx.Node], stop: Container[fx.Node] = ()) -> set[fx.Node]:
    """The roots and all that needs them, other than through the nodes in `stop`."""
    return _reach(roots, lambda node: node.users, lambda node: node not in stop)


def ancestors(roots: Iterable[fx.Node], among: Container[fx.Node] | None = None) -> set[fx.Node]:
    """The roots and all that they need. With `among`, only those of its nodes that are reached through its nodes."""
    return _reach(roots, lambda node: node.all_input_nodes, lambda node: among is None or node in among)


def _reach(
    roots: Iterable[fx.Node], step: Callable[[fx.Node], Iterable[fx.Node]], allowed: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    found: set[fx.Node] = set()
    stack = list(roots)
    while stack:
        if (node := stack.pop()) not in found and allowed(node):
            found.add(node)
            stack.extend(step(node))
    return found


def backward_of(joint: fx.Graph) -> set[fx.Node]:
    """The nodes that need an incoming gradient. An inference graph has none."""
    return descendants(partitioner.tangents(joint))


def outside_forward(joint: fx.Graph) -> set[fx.Node]:
    """The ops that the forward's results do not need. Unlike `backward_of`, it has those that read no gradient."""
    backward = backward_of(joint)
    forward = ancestors(node for node in joint.output_node().all_input_nodes if node not in backward)
    return {node for node in joint.nodes if node not in forward and node.op != "placeholder"}
