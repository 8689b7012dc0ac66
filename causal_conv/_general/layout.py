"""Whether a call is channels-last. As in torch it is if its input or its weight is."""

from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    if strides[1] != 1:
        return False
    # A 1x1 filter has both layouts at once. Only the stride of its last axis shows which was meant.
    return strides[-1] > 1 or max(tuple(tensor.shape)[2:]) > 1


def to_channels_last(x: Tensor) -> Tensor:
    """Without gaps, and with the usual strides on axes of size 1 too. It copies only if it must."""
    pixels = x.movedim(1, -1)
    return pixels.contiguous().flatten().view(pixels.shape).movedim(-1, 1)


def choose_layout(x: Tensor, weight: Tensor) -> tuple[Tensor, bool]:
    """The input for the kernels, and whether the result and its gradient are channels-last."""
    if is_channels_last(x):
        return x, True
    # A weight that is stored taps first, as Keras's are, does not count.
    if not is_channels_last(weight) or weight.stride(0) < weight.stride(2):
        return x, False
    # Dense kernels arrange their input themselves. The others are slow between two layouts.
    is_depthwise = weight.shape[1] == 1 and x.shape[1] > 1
    return (to_channels_last(x) if is_depthwise else x), True
