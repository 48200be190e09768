"""`memory="low"`: a training head works through its tokens in chunks, and never holds all its logits."""
