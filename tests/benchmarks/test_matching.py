"""The pass does the same work for each layer, however many there are."""

import cProfile
import pstats

import pytest

from benchmarks.matching import LAYERS, run_pass, stack


def calls_per_layer(layer, depth):
    gm, profile = stack(layer, depth), cProfile.Profile()
    profile.runcall(run_pass, gm)
    assert not any("aten.mm" in str(node.target) for node in gm.graph.nodes)
    return pstats.Stats(profile).total_calls / depth


@pytest.mark.parametrize("name", LAYERS)
def test_function_calls_grow_linearly(name):
    _, shallow, deep = (calls_per_layer(LAYERS[name], depth) for depth in (4, 10, 50))  # the first fills the caches
    assert deep < 1.05 * shallow
