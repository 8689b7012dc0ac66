"""Convolution over trees of draft tokens."""
