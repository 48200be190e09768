"""Keeps apart the tensors that a graph returns, where they are copies and views of a region's result.

Inductor drops a copy that has its source's strides, unless the graph returns the memory of both. It reads that from the
nodes' fake tensors.
"""

from __future__ import annotations

from torch import fx

from fxfuse.host import dispatch, symbolic
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import strides_of


def keep_apart(result: fx.Node) -> None:
    """A slice that has become a product has lost its gaps, so Inductor would drop all its copies, and return one tensor
    for them. Once one of them is the result itself, the others stay.
    """
    copies = _copies_before(result)
    returned = [path for view, path in copies.items() if any(user.op == "output" for user in view.users)]
    if not returned:
        return
    _refresh(result)
    idle = (path for path in returned if all(strides_of(copy) == strides_of(nodes.source(copy)) for copy in path))
    if len(returned) > 1 and (dropped := min(idle, key=len, default=[])):
        for copy in dropped:
            copy.replace_all_uses_with(nodes.source(copy))
            copy.graph.erase_node(copy)
        _refresh(result)


def _copies_before(tensor: fx.Node) -> dict[fx.Node, list[fx.Node]]:
    """The tensor, and after it its views and copies, each with the copies that lead to it."""
    views, copies = [tensor], {tensor: list[fx.Node]()}
    for view in views:
        for user in view.users:
            shares = nodes.is_part(user) or getattr(user.target, "is_view", False)
            if shares and nodes.source(user) is view and not symbolic.makes_symbols(user):
                views.append(user)
                copies[user] = copies[view] + [user] * (nodes.name(user) == "aten.clone")
    return copies


def _refresh(tensor: fx.Node) -> None:
    """With the fake tensors of the node that it replaced, `y[-1]` and `y.clone()` would come to share memory."""
    with dispatch.fake_tensors(tensor.meta["val"]):
        for view in list(_copies_before(tensor))[1:]:
            args, kwargs = fx.map_arg((view.args, view.kwargs), lambda arg: arg.meta["val"])
            view.meta["val"] = view.target(*args, **kwargs)  # type: ignore[operator]
