"""`memory="low"`: a training head works through its tokens or classes in chunks, and never holds all its logits.

`calls.py` puts a call of the operator of `chunks.py` in place of a head's exits. `schemes.py` ranks the ways to do
that, and `rewrite.py` takes the first that works. `heads/` has the terms.
"""
