"""`fxfuse.compile`. A module named `compile` would, once imported, take the place of that function."""
