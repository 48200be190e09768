"""A training head that never forms its logits' gradient, and skips the tokens whose label is ignored.

Away from the label, that gradient is exp(logit) times one number for each token. So the forward stores
exp(logit - shift) in place of the logits, the backward writes one element of each row, and both of its matmuls read
that tile as it is. The numbers go onto the other operand, or into the epilogue.

The shift must be known before the row's maximum is, so it is a guess: the maximum of the first few classes. bfloat16
has the range for a guess that is far too low. If one is lower still, the backward stores the tile again.

`terms.py` takes the gradient apart, and `ignored.py` proves which tokens do not count. `rewrite.py` writes the forward,
and `products.py` the backward's matmuls, through `calls.py`. `mend.py` is the operator that writes to the tile.
"""
