"""`memory="low"`: a training head works through its tokens in chunks, and never holds all its logits.

The logits are a product of M tokens by N classes. A tensor with an element for each token and class is *wide*.
`head.py` finds the wide tensors and their *exits*, the smaller results that the rest of the graph reads. `lifting.py`
writes the exits as a Program, `calls.py` puts a call of the operator of `chunks.py` in their place, and `rewrite.py`
decides between one such call and two.
"""
