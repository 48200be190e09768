"""Finds regions in an FX graph, turns them into Programs and rewrites the graph. This package knows no CUDA."""
