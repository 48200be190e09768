"""Draws an Outline as SVG: a box for each op, a cluster around each region, and one box for layers that repeat."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from fxfuse.report.entry import RegionReport
from fxfuse.report.layout import Box, Layout, arrange
from fxfuse.report.outline import Op, Outline, Piece

_CHARACTER, _LINE, _PADDING = 7.3, 15, 8  # pixels
_LONGEST_LABEL = 40
_GOLDEN_ANGLE = 137.5  # keeps the hues of successive Programs far apart
_LEAST_SCALE = 0.7  # in a narrower window the picture scrolls


@dataclass
class _Shape:
    """What is laid out as one box."""

    box: Box
    svg: str  # with its top left corner at the origin
    ops: Sequence[Op]


def draw(outline: Outline, entries: Sequence[RegionReport], programs: Sequence[int | None]) -> str:
    """`programs` has the number of each entry's Program on the page."""
    shapes = []
    for shown, folded in outline.runs():
        for piece in shown:
            members = [op for op in piece.ops if op.entry is not None]
            shapes += [_op(op) for op in piece.ops if op.entry is None]
            if piece.entry is not None:
                shapes.append(_matmul(members, entries[piece.entry], programs[piece.entry]))
        if folded:
            shapes.append(_fold(shown, folded, entries))
    layout, body = _arranged(shapes)
    width, height = layout.width + 2 * _PADDING, layout.height + 2 * _PADDING
    view = f"{-_PADDING} {-_PADDING} {width:.0f} {height:.0f}"
    style = f"max-width:{width:.0f}px;min-width:{_LEAST_SCALE * width:.0f}px"
    return f'<svg viewBox="{view}" style="{style}" aria-label="The graph">{body}</svg>'


def hue(program: int) -> str:
    return f'style="--hue:{(140 + program * _GOLDEN_ANGLE) % 360:.0f}"'


def _op(op: Op) -> _Shape:
    label = op.op.removeprefix("aten.").removeprefix("prims.").removeprefix("_scaled_dot_product_")
    return _labelled("op", [label], f"{op.name} = {op.op}({', '.join(op.inputs)}) {op.type}", [op])


def _matmul(ops: Sequence[Op], entry: RegionReport, program: int | None) -> _Shape:
    lines, tip = [entry.site if entry.fused else "matmul, not fused", entry.module], str(entry)
    if entry.fused and program is not None:
        inside, body = _arranged([*map(_op, ops)])
        shape = _labelled("region", lines, tip, ops, inside, body)
    else:
        shape = _labelled("declined", lines, tip, ops)
    if program is not None:
        shape.svg = f'<a href="#program-{program}" {hue(program)}>{shape.svg}</a>'
    return shape


def _fold(shown: Sequence[Piece], folded: Sequence[Piece], entries: Sequence[RegionReport]) -> _Shape:
    names = [entries[piece.entry].module for piece in folded if piece.entry is not None]
    what = f"The {len(shown)} sites above" if len(shown) > 1 else "The site above"
    lines = [f"{what}, {len(folded) // len(shown)} more times"]
    lines += [f"from {names[0]}", f"to {names[-1]}"] if names and names[0] and names[-1] else []
    return _labelled("fold", lines, " ".join(lines), [op for piece in folded for op in piece.ops])


def _labelled(
    kind: str, lines: Sequence[str], tip: str, ops: Sequence[Op], inside: Layout | None = None, body: str = ""
) -> _Shape:
    """A box with lines of text, and under them perhaps a drawing."""
    lines = [line if len(line) <= _LONGEST_LABEL else "…" + line[1 - _LONGEST_LABEL :] for line in lines if line]
    width = max(_CHARACTER * max(map(len, lines)), inside.width if inside else 0) + 2 * _PADDING
    height = _LINE * len(lines) + 6.0
    if inside:
        body = _moved(body, (width - inside.width) / 2, height + 2)
        height += inside.height + 2 + _PADDING
    texts = (f'<text x="{width / 2:.0f}" y="{_LINE * i}">{escape(line)}</text>' for i, line in enumerate(lines, 1))
    frame = f'<rect width="{width:.0f}" height="{height:.0f}" rx="5"/>'
    svg = f'<g class="{kind}"><title>{escape(tip)}</title>{frame}{"".join(texts)}{body}</g>'
    return _Shape(Box(width, height), svg, ops)


def _arranged(shapes: Sequence[_Shape]) -> tuple[Layout, str]:
    homes = {op.name: i for i, shape in enumerate(shapes) for op in shape.ops}
    inputs: Mapping[Hashable, list[int]] = {
        i: sorted({homes.get(name, i) for op in shape.ops for name in op.inputs} - {i})
        for i, shape in enumerate(shapes)
    }
    layout = arrange({i: shape.box for i, shape in enumerate(shapes)}, inputs)
    boxes = (_moved(shape.svg, shape.box.x - shape.box.width / 2, shape.box.y) for shape in shapes)
    return layout, f'<path d="{"".join(map(_edge, layout.edges))}"/>{"".join(boxes)}'


def _edge(points: Sequence[tuple[float, float]]) -> str:
    """Curves that leave and arrive straight down, and an arrowhead."""
    path = "M{:.0f} {:.0f}".format(*points[0])
    for (x, y), (to_x, to_y) in itertools.pairwise(points):
        bend = f"C{x:.0f} {(y + to_y) / 2:.0f} {to_x:.0f} {(y + to_y) / 2 - 4:.0f} {to_x:.0f} {to_y:.0f}"
        path += f"V{to_y:.0f}" if round(x) == round(to_x) else bend
    return path + "m-3 -4l3 4l3 -4"


def _moved(svg: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:.0f} {y:.0f})">{svg}</g>'
