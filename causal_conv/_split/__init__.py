"""The causal convolution with its channels cut into parts, and heads normalised."""
