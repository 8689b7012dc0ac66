"""General convolution in one, two and three dimensions, plain and transposed."""
