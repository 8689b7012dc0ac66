"""An allocation that fails in an op raises what it would have raised in torch."""

import gc
import weakref

import pytest
import torch

import causal_conv
from causal_conv._runtime.allocation import raise_if_allocation
from causal_conv.engines import sglang, vllm

pytestmark = pytest.mark.not_emulated

LONG = 2**30
DIM = 3 * 2**16  # With LONG tokens, a result is larger than any address space.


def repeated(device, *shape):
    return torch.zeros((), device=device).expand(shape)


def backward(x, state, weight):
    """Only the gradient of `initial_states` is too large."""
    past = x.detach().requires_grad_()
    y = causal_conv.causal_conv1d_fn(x[..., :1], weight, initial_states=past)
    torch.autograd.grad(y.sum(), past)


def first(x):
    return torch.zeros(1, dtype=torch.int32, device=x.device)


CALLS = {
    "fn": lambda x, s, w: causal_conv.causal_conv1d_fn(x, w),
    "tracked": lambda x, s, w: causal_conv.causal_conv1d_fn(x, w.requires_grad_()),
    "backward": backward,
    "decode": lambda x, s, w: causal_conv.causal_conv1d_update(x, s, w),
    "update": lambda x, s, w: causal_conv.causal_conv1d_update(x, s, w, None, None, None, first(x)),
    "tracked state": lambda x, s, w: torch.no_grad()(causal_conv.causal_conv1d_update)(
        x, s.requires_grad_() + 0, w
    ),
    "gated decode": lambda x, s, w: causal_conv.gated_conv1d_update(x, s[:, ::3], w[::3]),
    "split": lambda x, s, w: causal_conv.split_conv1d_fn(x, w, sizes=[DIM]),
    "split decode": lambda x, s, w: causal_conv.split_conv1d_update(x, s, w, sizes=[DIM]),
    "split update": lambda x, s, w: causal_conv.split_conv1d_update(
        x, s, w, sizes=[DIM], conv_state_indices=first(x)
    ),
    "light": lambda x, s, w: causal_conv.lightconv1d(x, w),
    "vllm": lambda x, s, w: vllm.causal_conv1d_update(x, s, w),
    "sglang": lambda x, s, w: sglang.causal_conv1d_update(x, s, w),
}


def words_of_torch(device):
    return "DefaultCPUAllocator: can't allocate memory" if device == "cpu" else "CUDA out of memory"


@pytest.mark.parametrize("name", CALLS)
def test_lack_of_memory(device, name):
    x, weight = repeated(device, 1, DIM, LONG), torch.zeros(DIM, 2, device=device)
    with pytest.raises(torch.OutOfMemoryError, match=f"causal_conv: .*{words_of_torch(device)}"):
        CALLS[name](x, torch.zeros(1, DIM, 1, device=device), weight)


def test_lack_of_memory_in_a_general_convolution(gpu):
    with pytest.raises(torch.OutOfMemoryError, match=r"causal_conv: .*CUDA out of memory"):
        causal_conv.conv1d(repeated(gpu, 1, 1, 2**24), torch.zeros(DIM, 1, 3, device=gpu))


def test_lack_of_memory_in_its_backward(gpu):
    x, weight = repeated(gpu, 1, DIM, 2**24).requires_grad_(), torch.zeros(1, DIM, 1, device=gpu)
    y = causal_conv.conv1d(x, weight, stride=2**24)
    with pytest.raises(torch.OutOfMemoryError, match=r"causal_conv: .*CUDA out of memory"):
        y.sum().backward()


def test_a_graph_gets_the_words_without_the_type(device):
    arguments = (repeated(device, 1, DIM, LONG), torch.zeros(DIM, 2, device=device))
    compiled = torch.compile(causal_conv.causal_conv1d_fn, fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=words_of_torch(device)):
        compiled(*arguments)


def test_another_cause_is_not_called_a_lack_of_memory(device):
    x = repeated(device, 2**14, 2**18, LONG)  # Its bytes overflow 64 bits.
    with pytest.raises(RuntimeError, match="overflow") as raised:
        causal_conv.causal_conv1d_fn(x, torch.zeros(2**18, 2, device=device))
    assert type(raised.value) is RuntimeError
    assert words_of_torch(device) not in str(raised.value)


def test_a_request_that_fits_once_the_op_has_let_go():
    failure = "causal_conv: could not allocate a tensor of shape (8,) with 4-byte elements on cpu: "
    with pytest.raises(torch.OutOfMemoryError, match="can't allocate memory"):
        raise_if_allocation(RuntimeError(failure + words_of_torch("cpu")))
    raise_if_allocation(RuntimeError(failure + "a passing fault"))


def test_the_error_keeps_no_tensor_alive():
    """A program that retries with a smaller batch needs the memory back at once."""
    x = repeated("cpu", 1, DIM, LONG)
    is_alive = weakref.ref(x)
    gc.disable()
    try:
        causal_conv.causal_conv1d_fn(x, torch.zeros(DIM, 2))
    except torch.OutOfMemoryError:
        del x
    finally:
        is_freed = is_alive() is None
        gc.enable()
    assert is_freed
