"""Gives an op's failed allocation the type and the words that torch would have given it."""

import re

import torch

_FAILURE = re.compile(  # from csrc/ops/allocate.cpp
    r"(causal_conv: could not allocate a tensor of shape (.*?) with (\d+)-byte elements on (\S+):) "
)
_LACK_OF_MEMORY = re.compile("out of memory|can't allocate memory")


def raise_if_allocation(error: RuntimeError) -> None:
    """For the handler around an eager call of an op, which goes on to raise any other error.

    The stable ABI loses the type of the cause, and before torch 2.13 its text too. So this makes
    the same request again, from Python. A handler costs nothing, where a wrapper would add a frame.
    """
    failure = _FAILURE.match(str(error))
    if failure is None or isinstance(error, torch.OutOfMemoryError):
        return
    request, shape, element_size, device = failure.groups()
    sizes = [int(size) for size in re.findall(r"\d+", shape)]
    try:
        torch.empty((*sizes, int(element_size)), dtype=torch.uint8, device=device)
    except RuntimeError as cause:
        if isinstance(cause, torch.OutOfMemoryError) or _LACK_OF_MEMORY.search(str(cause)):
            raise torch.OutOfMemoryError(f"{request} {cause}") from None
        raise cause from None
    # There is room now that the op has freed its other tensors.
    if _LACK_OF_MEMORY.search(str(error)):
        raise torch.OutOfMemoryError(str(error)) from None
