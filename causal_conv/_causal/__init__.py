"""The causal and gated functions."""
