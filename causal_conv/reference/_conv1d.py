"""A causal call as one `F.conv1d`: the form for graphs and tensors that must do without our ops.

It takes no packed batch. A runtime has a fast kernel for it, and it fixes no size of `x`.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve_rows(
    u: Tensor, past: Tensor | None, weight: Tensor, bias: Tensor | None, dilation: int
) -> Tensor:
    """The sums before the activation, in the dtype of `u`."""
    dim, width = int(weight.shape[0]), int(weight.shape[-1])
    history = (width - 1) * dilation
    if past is None or history == 0:
        inputs = F.pad(u, (history, 0))
    else:
        inputs = torch.cat([past[..., -history:].to(u.dtype), u], 2)
    filters = (weight if weight.dim() == 3 else weight[:, None]).to(u.dtype)
    device = u.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_cast else nullcontext():
        return F.conv1d(
            inputs, filters, None if bias is None else bias.to(u.dtype), 1, 0, dilation, dim
        )


def last_columns(u: Tensor, past: Tensor | None, columns: int) -> Tensor:
    """(batch, dim, columns): the newest inputs of each row, channel-last."""
    if columns == 0:
        return u[..., :0]
    inputs = u[..., -columns:] if past is None else torch.cat([past, u[..., -columns:]], 2)
    return F.pad(inputs, (columns, 0))[..., -columns:].transpose(1, 2).contiguous().transpose(1, 2)
