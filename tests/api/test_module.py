"""nn.CausalConv1d, against the depthwise torch.nn.Conv1d that it replaces."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from causal_conv.nn import CausalConv1d

pytestmark = pytest.mark.not_emulated


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dilation", [1, 3])
def test_replaces_a_depthwise_conv1d(device, bias, dilation):
    where = {"device": device, "dtype": torch.float64}
    theirs = torch.nn.Conv1d(6, 6, 4, 1, 3 * dilation, dilation, groups=6, bias=bias, **where)
    ours = CausalConv1d(6, 4, bias, "silu", dilation, **where)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 6, 17, **where)
    y, expected = ours(x), F.silu(theirs(x)[..., :17])
    assert_close(y, expected)
    assert_close(
        torch.autograd.grad(y.square().sum(), list(ours.parameters())),
        torch.autograd.grad(expected.square().sum(), list(theirs.parameters())),
    )


def test_starts_from_the_weights_of_conv1d():
    theirs = torch.nn.Conv1d(6, 6, 4, groups=6)
    torch.manual_seed(0)
    assert_close(CausalConv1d(6, 4).state_dict(), theirs.state_dict())


def test_steps_continue_a_prefill(device):
    conv = CausalConv1d(8, 3, activation="silu", dilation=2, device=device)
    x, state = torch.randn(2, 8, 9, device=device), conv.allocate_state(2, extra=1)
    assert_close(state, torch.zeros(2, 8, 5, device=device))
    with torch.no_grad():
        prefill = conv(x[..., :7], final_states_out=state)
    conv.step(torch.randn(2, 8, device=device), state)  # a draft, rejected below
    steps = conv.step(x[..., 7:], state, rollback=torch.tensor([1, 1], device=device))
    assert torch.equal(torch.cat([prefill, steps], dim=2), conv(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CausalConv1d(4, 0), "width must be from 1 to 4096, got 0"),
        (lambda: CausalConv1d(-1, 2), "dim must not be negative"),
        (lambda: CausalConv1d(4, 2, dilation=0), "dilation must be at least 1"),
        (lambda: CausalConv1d(4, 3, dilation=2**30), "dilation under 2"),
        (lambda: CausalConv1d(4, 2, activation="relu"), "activation must be"),
        (lambda: CausalConv1d(4, 2).allocate_state(1, extra=-1), "extra must not be negative"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(RuntimeError, match=message):
        make()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((16, 4, "silu"), "bias"),
        ((16, 16, 4), "bias"),
        ((16, 16, 1), "bias"),
        ((16, (4,)), "width"),
        ((16, True), "width"),
        ((16.0, 4), "dim"),
        ((16, 4, True, None, True), "dilation"),
        ((16, 4, True, None, "cpu"), "dilation"),
    ],
)
def test_an_argument_in_the_wrong_place(arguments, name):
    with pytest.raises(TypeError, match=f"{name} must be"):
        CausalConv1d(*arguments)


@pytest.mark.parametrize(("shape", "cure"), [((2, 10, 16), r". Pass x\.mT"), ((2, 10, 12), "$")])
def test_an_input_with_other_channels_is_blamed(shape, cure):
    conv, x = CausalConv1d(16, 4), torch.zeros(shape)
    for call in (conv, lambda x: conv.step(x, conv.allocate_state(2))):
        with pytest.raises(RuntimeError, match=rf"x must have shape \(batch, 16, seqlen.*\){cure}"):
            call(x)
