"""Tools for people: what was fused, how accurate it is, and how fast."""
