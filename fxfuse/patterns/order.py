"""An order for the graph's nodes in which the members of each accepted region stand together.

A region that is contiguous in a valid order is convex, even with the other regions taken as single nodes. So one
forward scan from a matmul tells which nodes it may take in, and nothing ever searches the whole graph.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import Size

REACH = 1024  # how many nodes past its matmul a region looks, which keeps matching linear in the graph's size


class Order:
    def __init__(self, graph: fx.Graph) -> None:
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.position = {node: i for i, node in enumerate(self.nodes)}
        self.claimed: set[fx.Node] = set()
        # The claimed nodes that their region stores, each with the width of its rows if those are padded
        self.stored: dict[fx.Node, Size | None] = {}
        self.epoch: dict[fx.Node, int] = {}  # how many mutations come before the node, or with it
        self._after: dict[fx.Node, list[fx.Node]] = {}  # what a node must follow, besides its arguments
        epoch, last_effect = 0, None
        for node in self.nodes:
            epoch += nodes.mutates(node)
            self.epoch[node] = epoch
            if nodes.has_effect(node):
                self._after[node] = [last_effect] if last_effect else []
                last_effect = node

    def needs(self, node: fx.Node) -> list[fx.Node]:
        return node.all_input_nodes + self._after.get(node, [])

    def undisturbed(self, a: fx.Node, b: fx.Node) -> bool:
        """Whether no mutation lies between two nodes."""
        return self.epoch[a] == self.epoch[b]

    def within_reach(self, seed: fx.Node, node: fx.Node) -> bool:
        near = 0 <= self.position[node] - self.position[seed] < REACH
        return near and node.op != "output" and self.undisturbed(seed, node)

    def following(self, seed: fx.Node) -> Iterator[fx.Node]:
        """The seed and the nodes after it that are within its reach."""
        for position in range(self.position[seed], len(self.nodes)):
            if not self.within_reach(seed, self.nodes[position]):
                return
            yield self.nodes[position]

    def postpone(self, node: fx.Node, other: fx.Node) -> None:
        """Moves a node, with all that needs it, behind a later one, if it may. No region may be claimed yet."""
        first, last = self.position[node], self.position[other]
        window, moved = self.nodes[first : last + 1], {node}
        for each in window:
            if not moved.isdisjoint(self.needs(each)):
                moved.add(each)
        if other not in moved and self.undisturbed(node, other):
            self.nodes[first : last + 1] = sorted(window, key=moved.__contains__)
            self.position.update((self.nodes[i], i) for i in range(first, last + 1))

    def claim(self, members: Collection[fx.Node]) -> None:
        """Brings a convex set of nodes together, after all that they need, and keeps them together from now on."""
        block = sorted(members, key=self.position.__getitem__)
        first, last = self.position[block[0]], self.position[block[-1]]
        window, inside = self.nodes[first : last + 1], set(block)
        needed = set(block)
        for node in reversed(window):
            if node in needed:
                needed.update(self.needs(node))
        before = [node for node in window if node in needed and node not in inside]
        self.nodes[first : last + 1] = before + block + [node for node in window if node not in needed]
        self.position.update((self.nodes[i], i) for i in range(first, last + 1))
        self.claimed.update(block)
        # From now on, a node that needs one member needs them all, and so all that any of them needs.
        outside = [need for node in block for need in self.needs(node) if need not in inside]
        for previous, node in zip([None, *block], block, strict=False):
            self._after[node] = outside if previous is None else [previous]
        for node in block:
            for user in node.users:
                if user not in inside and node is not block[-1]:
                    self._after.setdefault(user, []).append(block[-1])
