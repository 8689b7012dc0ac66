"""Lightweight and dynamic convolution."""
