"""General convolution: conv1d, conv2d and conv3d."""
