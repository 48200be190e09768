"""Times eager PyTorch, Inductor, fxfuse and bare cuBLAS side by side. Run `python -m benchmarks --help`."""
