"""Grows a region from a matmul: takes in each consumer that fits, and notes why the others do not."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from torch import fx

from fxfuse.ir.extent import LEFT, RIGHT, TILE, ProgramError
from fxfuse.ir.value import Value
from fxfuse.patterns import nodes, reductions, rotary, samples, slices
from fxfuse.patterns.frame import Cut, Frame
from fxfuse.patterns.matmul import Matmul
from fxfuse.patterns.order import REACH, Order
from fxfuse.patterns.pointwise import lift_pointwise, lift_view, read_outside
from fxfuse.patterns.rotary import Half
from fxfuse.patterns.scope import Placed, Scope
from fxfuse.patterns.sizes import Symbols, product, shape_of
from fxfuse.patterns.sums import Sum
from fxfuse.reasons import Why

MAX_NODES = 256
MAX_INPUTS = 12


@dataclass(frozen=True)
class Context:
    """What all the regions of one graph share."""

    order: Order
    symbols: Symbols
    matmuls: dict[fx.Node, Matmul]
    tied: Container[fx.Node]  # the values that must be computed only once: see ties.py
    widenings: set[fx.Node] = field(default_factory=set)  # these stay outside every region: see casts.py


class Growth:
    """One scan from the first of `matmuls`. `veto` may refuse a node by giving a reason.

    `cut` divides the product into samples as soon as it has the cut's size, which may be only after a slice.
    With `halves`, two slices may become two products. With `joins`, slices that are halves wait for their `cat`.
    """

    def __init__(
        self,
        context: Context,
        matmuls: Sequence[Sum],
        veto: Callable[[fx.Node], str | None] = lambda node: None,
        halves: bool = False,
        cut: Cut | None = None,
        joins: bool = False,
    ) -> None:
        first = matmuls[0]
        self.context, self.matmuls, self.veto, self.halves, self.cut = context, matmuls, veto, halves, cut
        sizes = [first.m, first.n] if first.b == 1 else [first.m, first.n, first.b]
        shared, ends = (context.order, context.symbols, context.tied), first.terms[0].ends
        self.scope = Scope(*shared, first.node, sizes, first.b != 1, joins, ends)
        self._first_cut = cut if samples.begin(self.scope, cut) else None
        self._unsliced = (self.scope.m, self.scope.n, self.scope.b)
        self.members: dict[fx.Node, None] = {}
        self.roots: list[fx.Node] = []  # the members that stand for a product
        self.was_halved = False
        self.met_halves = False  # whether `joins` would have made a difference
        self._halves: dict[fx.Node, Half] = {}  # these members are not placed, so none can become an output
        self.stops: dict[fx.Node, str] = {}
        self.rivals: list[Matmul] = []  # later matmuls whose consumers this region has met
        self._waiting: set[fx.Node] = set()  # the users that the scan has yet to reach
        self._downstream: set[fx.Node] = set()  # outside nodes that depend on the region
        self._follows: dict[fx.Node, Matmul] = {}  # outside nodes that are a pointwise function of a later product
        self._scan()
        self.computing = {member for member in self.members if not nodes.is_view(member)}

    @property
    def is_joined(self) -> bool:
        """Whether it took both halves, and nothing outside reads either."""
        both = len({half.place for half in self._halves.values()}) == 2
        return both and all(user in self.members for half in self._halves for user in half.users)

    def _scan(self) -> None:
        order, seeds = self.context.order, {matmul.node: matmul for matmul in self.matmuls}
        self._waiting.update(seeds)
        for node in order.following(self.scope.seed):
            if not self._waiting:
                break
            wanted = node in self._waiting
            self._waiting.discard(node)
            if node in self.members:
                continue
            if wanted:
                try:
                    self._take(node, seeds.get(node))
                    continue
                except ProgramError as error:
                    if node is self.scope.seed:
                        raise
                    self.stops[node] = error.reason
            self._pass_over(node)

    def _pass_over(self, node: fx.Node) -> None:
        needs = self.context.order.needs(node)
        if any(need in self.members or need in self._downstream for need in needs):
            self._downstream.add(node)
        elif node in self.context.matmuls and node not in self.context.order.claimed:
            self.scope.later.add(node)
            self._follows[node] = self.context.matmuls[node]
        elif self.scope.later.intersection(needs):
            self.scope.later.add(node)
            if nodes.is_pointwise(node) or nodes.is_view(node) or nodes.name(node) == "aten.slice":
                for need in node.all_input_nodes:
                    if need in self._follows:
                        self._follows[node] = self._follows[need]

    def _take(self, node: fx.Node, matmul: Sum | None) -> None:
        order, scope, name = self.context.order, self.scope, nodes.name(node)
        known = nodes.is_view(node) or nodes.is_pointwise(node) or name in (*reductions.TARGETS, *slices.TARGETS)
        reads_half = not self._halves.keys().isdisjoint(node.all_input_nodes)
        if matmul is None and not (known or reads_half):
            raise ProgramError(Why.OWN_REGION() if name in nodes.SEEDS else Why.NOT_IN_TABLE())
        if node in order.claimed:
            raise ProgramError(Why.EARLIER_REGION())
        if node in self.context.widenings:
            raise ProgramError(Why.WIDENS_OPERAND())
        if not scope.unfinished.keys().isdisjoint(node.all_input_nodes):
            raise ProgramError(Why.AFTER_UNFINISHED())
        if self._downstream.intersection(order.needs(node)):
            raise ProgramError(Why.DEPENDS_ON_REGION())
        if len(self.members) >= MAX_NODES or len(scope.loaded) >= MAX_INPUTS:
            raise ProgramError(Why.TOO_MANY_NODES(nodes=MAX_NODES, inputs=MAX_INPUTS))
        if matmul is None and (reason := self.veto(node)):
            raise ProgramError(reason)

        parted = rotary.halves_of(scope, node)
        self.met_halves |= bool(parted)
        lifted: Mapping[fx.Node, Placed | Half]
        if matmul is not None:
            lifted = {node: self._product(matmul)}
            self.roots.append(node)
            self.members.update(dict.fromkeys(matmul.inner))
        elif reads_half:
            lifted = {node: rotary.lift(scope, node, self._halves)}
        elif parted and scope.rotary:
            lifted = parted
        elif nodes.is_view(node):
            lifted = {node: lift_view(scope, node)}
        elif name in slices.TARGETS:
            lifted = self._narrow(nodes.source(node))
        elif name in reductions.TARGETS:
            lifted = reductions.lift_reduction(scope, node)
        else:
            self._defer_to_rival(node)
            lifted = {node: lift_pointwise(scope, node)}
        scope.placed.update({result: each for result, each in lifted.items() if isinstance(each, Placed)})
        self._halves.update({result: each for result, each in lifted.items() if isinstance(each, Half)})
        self.members.update(dict.fromkeys([node, *lifted]))
        for user in (user for result in lifted for user in result.users if user.op != "output"):
            if order.within_reach(scope.seed, user):
                self._waiting.add(user)
            elif order.undisturbed(scope.seed, user):
                self.stops[user] = Why.TOO_FAR(reach=REACH)
            else:
                self.stops[user] = Why.CHANGED_IN_PLACE()

    def _product(self, matmul: Sum) -> Placed:
        scope, first, cut = self.scope, self.matmuls[0], self._first_cut
        sliced = (scope.m, scope.n, scope.b) != self._unsliced
        if matmul is not first and (sliced or self.members.keys() & matmul.node.args):
            raise ProgramError(Why.CANNOT_PAIR())
        frame = Frame.of_product(matmul.m, matmul.n, matmul.b)
        frame = frame.cut(cut) if cut else frame

        def operands(term: Matmul) -> tuple[Value, Value]:
            left, right = (term if matmul is first else first.terms[0]).left, term.right
            if cut:
                left, right = samples.cut_operand(left, LEFT, cut), samples.cut_operand(right, RIGHT, cut)
            return scope.input(left, LEFT), scope.input(right, RIGHT)

        value = matmul.lift(operands, lambda outside, shape: read_outside(scope, outside, frame.reshape(shape)))
        return Placed(value, frame.reshape(shape_of(matmul.node)))

    def _narrow(self, tensor: fx.Node) -> dict[fx.Node, Placed]:
        scope = self.scope
        if self._halves:
            raise ProgramError(Why.SEVERAL_SLICINGS())
        for member in self.members:
            if member is not tensor and not self.members.keys() >= member.users.keys():
                raise ProgramError(Why.WHOLE_AND_SLICE())
        parts = [part for user in tensor.users for part in (user, *filter(nodes.is_item, user.users))]
        if not all(scope.order.within_reach(scope.seed, part) and part not in scope.order.claimed for part in parts):
            raise ProgramError(Why.FAR_FROM_SLICE())
        if any(self._downstream.intersection(part.all_input_nodes) for part in parts):
            raise ProgramError(Why.SLICE_BOUNDS())
        lifted = slices.lift_slices(scope, tensor, self.halves)
        if self.cut and samples.begin(scope, self.cut):
            lifted = {node: samples.cut_placed(scope, placed, self.cut) for node, placed in lifted.items()}
        scope.placed.clear()
        self.members.update(dict.fromkeys(tensor.users))
        self.roots = list(lifted)
        self.was_halved |= len(lifted) > 1 or any(nodes.name(node) == "aten.glu" for node in lifted)
        return lifted

    def _defer_to_rival(self, node: fx.Node) -> None:
        """A consumer of two products goes to the later one. The earlier would keep both alive, and so on for more."""
        for arg in node.all_input_nodes:
            rival = self._follows.get(arg)
            whole = product((self.scope.b, self.scope.m, self.scope.n))
            if rival is not None and product(shape_of(arg)) == whole and self._is_tile(node):
                self.rivals.append(rival)
                raise ProgramError(Why.LATER_MATMUL())

    def _is_tile(self, node: fx.Node) -> bool:
        placed = self.scope.placed
        return any(placed[arg].value.extent == TILE for arg in node.all_input_nodes if arg in placed)
