"""Fused linear layers for torch.compile."""
