"""Integer and complex convolution, as a few convolutions in fp64.

They need no kernels of their own that way, and inherit the promise of the same numbers.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# The convolution of an fp64 input with an fp64 weight, with all of the call's options but the bias.
Convolve = Callable[[Tensor, Tensor], Tensor]

_EXACT_BITS = 53  # fp64 holds every integer below 2^53


def convolve_complex(convolve: Convolve, x: Tensor, weight: Tensor) -> Tensor:
    """The result, in complex128."""
    a, b, c, d = (part.double() for part in (x.real, x.imag, weight.real, weight.imag))
    return torch.complex(convolve(a, c) - convolve(b, d), convolve(a, d) + convolve(b, c))


def convolve_integers(convolve: Convolve, x: Tensor, weight: Tensor) -> Tensor:
    """An int64 that is right modulo the range of the dtype, by long multiplication.

    The digits are so short that a whole sum of their products is exact. Products that lie wholly
    above the dtype's last bit would be lost as the result wraps, so they are not computed.
    """
    terms = weight.numel() // min(weight.shape[:2])  # at most, transposed or not
    digit_bits = 16 if terms <= 2 ** (_EXACT_BITS - 2 * 16) else 8
    shifts = list(range(0, 8 * x.dtype.itemsize, digit_bits))

    def digits(tensor: Tensor) -> list[Tensor]:
        return [((tensor.long() >> shift) & (2**digit_bits - 1)).double() for shift in shifts]

    xs, weights = digits(x), digits(weight)
    first, *rest = [
        convolve(xs[i], weights[j]).long() << shifts[i + j]
        for i in range(len(shifts))
        for j in range(len(shifts) - i)
    ]
    return sum(rest, first)
