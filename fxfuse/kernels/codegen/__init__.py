"""Writes each kernel's source and arguments, around the headers of `csrc/`."""
