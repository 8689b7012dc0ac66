"""compat/, called as the clients of causal-conv1d call it."""

import importlib.metadata
import inspect
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_gaps_untouched,
    assert_within_bound,
    kernels_run,
    lay_out,
    oracle,
    randn,
    to_numpy,
)
from support.stand_in import COMPAT, importable
from torch.testing import assert_close

import causal_conv

pytestmark = pytest.mark.not_emulated

NAMES = {
    "": "causal_conv1d_fn causal_conv1d_update __version__",
    ".causal_conv1d_interface": "causal_conv1d_fn causal_conv1d_update CausalConv1dFn "
    "causal_conv1d_ref causal_conv1d_update_ref causal_conv1d_cuda",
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
    installed = {path.relative_to(tmp_path / "site") for path in tmp_path.glob("site/**/*.py")}
    sources = [*COMPAT.glob("*.py"), *COMPAT.glob("causal_conv1d/*.py")]
    assert installed == {path.relative_to(COMPAT) for path in sources}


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


@pytest.mark.parametrize("first", ["causal_conv1d_cuda", "causal_conv1d"])
def test_the_compiled_layer_imports_in_either_order(first):
    with importable(True):
        importlib.import_module(first)
        interface = importlib.import_module("causal_conv1d.causal_conv1d_interface")
        assert interface.causal_conv1d_cuda is importlib.import_module("causal_conv1d_cuda")


@pytest.fixture
def cuda_module(compat):
    return importlib.import_module("causal_conv1d_cuda")


def old_call(device, release, silu):
    """bf16 arguments with all that `release` takes, and the oracle's results for them."""
    options = {"dtype": torch.bfloat16, "device": device}
    a = {"x": randn(2, 16, 11, layout="mamba", **options), "weight": randn(16, 4, **options)}
    a |= {"bias": randn(16, **options), "dy": randn(2, 16, 11, **options)}
    if release == "1.1":
        a["seq_idx"] = torch.tensor([[0] * 4 + [1] * 7] * 2, dtype=torch.int32, device=device)
    if release >= "1.2":
        a |= {"initial_states": randn(2, 16, 3, **options), "dfinal": randn(2, 16, 3, **options)}
    arrays = {name: to_numpy(tensor) for name, tensor in a.items()}
    return a, oracle.convolve(**arrays, activation="silu" if silu else None, final_len=3)


each_release = pytest.mark.parametrize("release", ["1.0", "1.1", "1.2", "1.5.1"])
each_activation = pytest.mark.parametrize("silu", [False, True])


@each_release
@each_activation
def test_the_compiled_forward_of_each_release(cuda_module, device, release, silu):
    a, expected = old_call(device, release, silu)
    out, final = torch.empty_like(a["x"]), a["x"].new_empty(2, 16, 3)
    middle = {
        "1.0": [],
        "1.1": [a.get("seq_idx")],
        "1.2": [None, a.get("initial_states"), final],
        "1.5.1": [None, a.get("initial_states"), out, final],
    }[release]
    y = cuda_module.causal_conv1d_fwd(
        a["x"], a["weight"].requires_grad_(), a["bias"], *middle, silu
    )
    if release == "1.5.1":
        assert y is None
        y = out
    assert not y.requires_grad
    assert_within_bound(y, expected["y"], 4)
    if release >= "1.2":
        assert_within_bound(final, expected["final"], 0)


@pytest.mark.parametrize("release", ["1.0", "1.1", "1.2"])
@each_activation
def test_the_compiled_backward_that_returns_gradients(cuda_module, device, release, silu):
    a, expected = old_call(device, release, silu)
    dx = lay_out(torch.zeros_like(a["x"]), "projection_slice")
    middle = {
        "1.0": [dx],
        "1.1": [a.get("seq_idx"), dx],
        "1.2": [None, a.get("initial_states"), a.get("dfinal"), dx, True],
    }[release]
    got = cuda_module.causal_conv1d_bwd(a["x"], a["weight"], a["bias"], a["dy"], *middle, silu)
    assert got[0] is dx
    names = ["x", "weight", "bias"] + ["initial_states"] * (release == "1.2")
    for name, gradient in zip(names, got, strict=True):
        assert gradient.dtype == torch.bfloat16
        assert_within_bound(gradient, expected[name], 22, name=name)


@each_activation
def test_the_compiled_backward_that_is_given_its_gradients(cuda_module, device, silu):
    """It adds to the fp32 gradients of the filter, with no rounding to bf16 on the way."""
    a, expected = old_call(device, "1.5.1", silu)
    read = [a["x"], a["weight"], a["bias"], a["dy"], None, a["initial_states"], a["dfinal"]]
    written = {name: torch.ones_like(a[name]) for name in ("x", "weight", "bias", "initial_states")}
    for name in ("weight", "bias"):
        written[name] = written[name].float()
        expected[name].add(..., 1, 1)
    assert cuda_module.causal_conv1d_bwd(*read, *written.values(), silu) is None
    for name, gradient in written.items():
        assert_within_bound(gradient, expected[name], 22, name=name)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"dx": None}, "dx must be a tensor"),
        ({"dweight": torch.zeros(1, 8, 4)}, r"dweight must have shape \(8, 4\)"),
        ({"dbias": None}, "dbias must be a tensor"),
        ({"bias": None}, "dbias must be None"),
        ({"dinitial_states": torch.zeros(2, 8, 4)}, r"dinitial_states must have shape \(2, 8, 3\)"),
    ],
)
def test_bad_gradients_are_refused_before_any_is_written(cuda_module, fault, message):
    x, weight, bias, past = inputs("cpu")
    written = {"dx": x, "dweight": weight, "dbias": bias, "dinitial_states": past}
    written = {name: torch.zeros_like(tensor) for name, tensor in written.items()}
    bias, *gradients = ({"bias": bias} | written | fault).values()
    with pytest.raises(RuntimeError, match=message):
        cuda_module.causal_conv1d_bwd(x, weight, bias, x, None, past, None, *gradients, True)
    assert not any(tensor.any() for tensor in written.values())


@pytest.mark.parametrize("release", ["1.0", "1.4", "1.5", "1.5.1"])
@each_activation
def test_the_compiled_update_of_each_release(cuda_module, device, release, silu):
    x, pool = randn(2, 8, 1, device=device), randn(2, 8, 4, device=device)
    weight, bias, out = randn(8, 4, device=device), randn(8, device=device), torch.empty_like(x)
    indices = {"cache_seqlens": [5, 2], "conv_state_indices": [1, 0]}
    indices = dict(list(indices.items())[: {"1.0": 0, "1.4": 1}.get(release, 2)])
    expected, after = oracle.update(
        *map(to_numpy, (x, pool, weight, bias)), **indices, activation="silu" if silu else None
    )
    last = [silu, *[torch.tensor(v, dtype=torch.int32, device=device) for v in indices.values()]]
    if release == "1.5.1":
        assert cuda_module.causal_conv1d_update(x, pool, weight, bias, out, *last) is None
    elif release == "1.0":
        out = cuda_module.causal_conv1d_update(x[:, :, 0], pool, weight, bias, *last)[:, :, None]
    else:
        out = cuda_module.causal_conv1d_update(x, pool, weight, bias, *last)
    assert_within_bound(out, expected, 4)
    assert (to_numpy(pool) == after).all()


@pytest.mark.parametrize(
    ("name", "counts"), [("fwd", "4, 5, 7, 8"), ("bwd", "6, 7, 10, 12"), ("update", "5, 6, 7, 8")]
)
def test_a_count_of_arguments_that_no_release_had(cuda_module, name, counts):
    with pytest.raises(TypeError, match=f"causal_conv1d_{name} takes .*{counts}.* got 9"):
        getattr(cuda_module, f"causal_conv1d_{name}")(*[None] * 9)


def test_the_activation_in_the_fifth_place(compat, device):
    a, expected = old_call(device, "1.1", silu=True)
    apply = compat.causal_conv1d_interface.CausalConv1dFn.apply
    for function in (compat.causal_conv1d_fn, apply, causal_conv.reference.causal_conv1d_fn):
        y = function(a["x"], a["weight"], a["bias"], a["seq_idx"], "silu")
        assert_within_bound(y, expected["y"], 4)
