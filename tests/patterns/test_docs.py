"""The tables and limits of docs/patterns.md cannot drift from the code."""

import pytest

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.patterns import growth, matcher, order, pointwise, reductions

KINDS = {"f": "float", "i": "int64", "b": "bool"}


@pytest.fixture
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs" / "patterns.md").read_text()


def rows(page, heading):
    """The body of the first table under a heading."""
    section = page.split(f"# {heading}\n")[1].split("\n#")[0]
    return [line for line in section.splitlines() if line.startswith("|")][2:]


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def test_the_table_of_pointwise_ops(page):
    assert rows(page, "Pointwise ops") == [
        f"| `{op.name}` | {code(op.targets.split()) or 'an idiom'} | {', '.join(KINDS[kind] for kind in op.kinds)} |"
        for op in POINTWISE.values()
    ]


def test_the_table_of_reductions(page):
    table = rows(page, "Reductions")
    assert [row.split("`")[1] for row in table] == list(REDUCTIONS)
    assert [target for target in reductions.TARGETS if f"`{target}`" not in "".join(table)] == []


def test_the_limits(page):
    limits = [growth.MAX_NODES, growth.MAX_INPUTS, order.REACH, pointwise.MAX_PRODUCER_DEPTH, matcher.MAX_CUTS]
    assert [int(row.split("|")[2]) for row in rows(page, "Limits")] == limits
