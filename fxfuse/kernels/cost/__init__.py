"""Predicts how long each way takes, picks the fastest, and sets it beside cuBLAS and Inductor."""
