"""Dense causal convolution: one pass over the input, and then a general convolution."""
