"""Advice that no single reason gives: it comes from what happens to a product after its region."""

GRAPH_BREAK = "Remove the break or move it past the matmul's consumers. torch.compile(fullgraph=True) explains it."
LOGITS = (
    "The compiled function returns the logits, so they are stored. "
    "Compiling a function that returns only the loss would save them."
)
