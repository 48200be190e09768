"""Tells people what was fused, and why not the rest: entries, advice, dumps and their pages."""
