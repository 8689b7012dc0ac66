"""compat/, called as the clients of causal-conv1d call it."""

import importlib.metadata
import inspect
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_gaps_untouched, kernels_run, lay_out, randn
from support.stand_in import COMPAT, importable
from torch.testing import assert_close

import causal_conv

pytestmark = pytest.mark.not_emulated

NAMES = {
    "": "causal_conv1d_fn causal_conv1d_update __version__",
    ".causal_conv1d_interface": "causal_conv1d_fn causal_conv1d_update CausalConv1dFn "
    "causal_conv1d_ref causal_conv1d_update_ref",
    ".causal_conv1d_varlen": "causal_conv1d_varlen_states causal_conv1d_varlen_states_ref",
    ".cpp_functions": "causal_conv1d_fwd_function causal_conv1d_bwd_function "
    "causal_conv1d_update_function _causal_conv1d_fwd_cpp",
}


@pytest.fixture
def compat():
    with importable(True):
        importlib.import_module("causal_conv1d.causal_conv1d_varlen")
        yield importlib.import_module("causal_conv1d")


def plain(x, weight, bias, past):
    joined = torch.cat([past, x], dim=2)
    return F.silu(F.conv1d(joined, weight[:, None], bias, groups=len(weight))), joined[..., -3:]


def inputs(device, layout="channel_last"):
    options = {"dtype": torch.float64, "device": device}
    return (
        randn(2, 8, 11, layout=layout, **options),
        randn(8, 4, **options),
        randn(8, **options),
        randn(2, 8, 3, **options),
    )


def test_installs_as_the_distribution_that_clients_ask_for(tmp_path):
    source = shutil.copytree(COMPAT, tmp_path / "source")  # a build leaves files behind
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--quiet", "--target", tmp_path / "site", source], check=True)
    (distribution,) = importlib.metadata.distributions(path=[str(tmp_path / "site")])
    assert (distribution.name, distribution.version) == ("causal-conv1d", "1.7.0+causal.conv")
    installed = {path.name for path in (tmp_path / "site/causal_conv1d").glob("*.py")}
    assert installed == {path.name for path in (COMPAT / "causal_conv1d").glob("*.py")}


@pytest.mark.parametrize("module", NAMES)
def test_has_every_name(compat, module):
    assert set(NAMES[module].split()) <= set(dir(importlib.import_module(f"causal_conv1d{module}")))


def test_the_functions_are_ours(compat):
    assert compat.__version__ == "1.7.0+causal.conv"
    assert compat.causal_conv1d_fn is causal_conv.causal_conv1d_fn
    assert compat.causal_conv1d_update is causal_conv.causal_conv1d_update
    x, weight, bias, past = inputs("cpu")
    apply = compat.causal_conv1d_interface.CausalConv1dFn.apply
    assert_close(
        apply(x, weight, bias, None, past, True, None, "silu"), plain(x, weight, bias, past)
    )


def test_keywords_are_those_of_the_original(compat):
    expected = {
        "causal_conv1d_fwd_function": "x weight bias seq_idx initial_states final_states_out "
        "silu_activation",
        "causal_conv1d_bwd_function": "x weight bias dout seq_idx initial_states dfinal_states dx "
        "return_dinitial_states silu_activation",
        "causal_conv1d_update_function": "x conv_state weight bias silu_activation cache_seqlens "
        "conv_state_indices",
        "_causal_conv1d_fwd_cpp": "x weight bias seq_idx initial_states out final_states_out "
        "silu_activation",
    }
    for name, parameters in expected.items():
        signature = inspect.signature(getattr(compat.cpp_functions, name))
        assert list(signature.parameters) == parameters.split()


def test_forward_runs_outside_autograd(compat, device):
    x, weight, bias, past = inputs(device)
    expected, weight = plain(x, weight, bias, past), weight.requires_grad_()
    final = torch.empty_like(past)
    y = compat.cpp_functions.causal_conv1d_fwd_function(x, weight, bias, None, past, final, True)
    assert not y.requires_grad
    assert_close((y, final), expected)

    out, final = lay_out(torch.zeros_like(x), "projection_slice"), torch.empty_like(past)
    assert (
        compat.cpp_functions._causal_conv1d_fwd_cpp(x, weight, bias, None, past, out, final, True)
        is None
    )
    assert_close((out, final), expected)
    assert_gaps_untouched(out)


@pytest.mark.parametrize("layout", ["mamba", "projection_slice", "megatron"])
@pytest.mark.parametrize("route", ["kernel", "compiled", "reference"])
def test_backward_writes_a_given_dx_in_place(compat, device, layout, route, monkeypatch):
    x, weight, bias, past = leaves = [t.requires_grad_() for t in inputs(device, layout)]
    dout, dfinal = torch.randn_like(x), torch.randn_like(past)
    expected = torch.autograd.grad(plain(*leaves), leaves, (dout, dfinal))
    backward = compat.cpp_functions.causal_conv1d_bwd_function
    if route == "compiled":
        backward = torch.compile(backward, fullgraph=True, backend="aot_eager")
    if route == "reference":
        monkeypatch.setattr("causal_conv._runtime.autograd.has_kernels", lambda x: False)

    dx = lay_out(torch.zeros_like(x), layout)
    with kernels_run() as kernels:
        got = backward(x, weight, bias, dout, None, past, dfinal, dx, True, True)
    assert bool(kernels) == (route != "reference")
    assert got[0] is dx
    assert not any(gradient.requires_grad for gradient in got)
    assert_close(got, expected)
    assert_gaps_untouched(dx)


def test_backward_of_what_is_absent(compat, device):
    x, weight, _, past = leaves = [t.requires_grad_() for t in inputs(device)]
    past.detach().zero_()
    dout, backward = torch.randn_like(x), compat.cpp_functions.causal_conv1d_bwd_function
    y, _ = plain(x, weight, None, past)
    expected = torch.autograd.grad(y, leaves, dout, allow_unused=True)
    assert_close(backward(x, weight, None, dout, None, None, None, None, True, True), expected)
    assert backward(x, weight, None, dout, None, past, None, None, False, True)[2:] == (None, None)


def test_update(compat, device):
    x, weight, bias, past = inputs(device)
    y, final = plain(x, weight, bias, past.flip(0))
    slots = torch.tensor([1, 0], dtype=torch.int32, device=device)
    update = compat.cpp_functions.causal_conv1d_update_function
    assert_close(update(x, past, weight, bias, True, None, slots), y)
    assert_close(past, final.flip(0))


@pytest.mark.parametrize("boundaries", [[0, 1, 1, 7, 9], [0, 0], [0]], ids=str)
def test_varlen_states(compat, device, boundaries):
    x = torch.randn(5, boundaries[-1], device=device).T
    states = compat.causal_conv1d_varlen.causal_conv1d_varlen_states(
        x, torch.tensor(boundaries, dtype=torch.int32, device=device), 3
    )
    assert states.shape == (len(boundaries) - 1, 5, 3)
    assert states.mT.is_contiguous()
    for state, start, end in zip(states, boundaries, boundaries[1:], strict=False):
        assert torch.equal(state, F.pad(x[start:end].T, (3, 0))[:, -3:])
