"""Bad input raises before anything is written, and names the argument and its fault."""

import re

import pytest
import torch
from support import assert_same_bits, randn

import causal_conv
from causal_conv import causal_conv1d_fn, causal_conv1d_update, reference
from causal_conv.engines import sglang, vllm

pytestmark = pytest.mark.not_emulated
each_implementation = pytest.mark.parametrize("functions", [causal_conv, reference])


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values)


SHARED_FAULTS = [
    ({"x": zeros(2, 8, 5, 1)}, r"x must have shape .*\(2, 8, 5, 1\)"),
    ({"x": zeros(2, 8, 5, dtype=torch.int32)}, r"x must be .*float16.* got .*int32"),
    ({"weight": zeros(7, 4)}, r"weight must .*8.* got \(7, 4\)"),
    ({"weight": zeros(8, 2, 4)}, r"weight must .* got \(8, 2, 4\)"),
    ({"weight": zeros(8, 0)}, r"weight must .* got .*\(8, 0\)"),
    ({"weight": zeros(8, 4097)}, r"weight must .*4096.* got .*4097"),
    ({"bias": zeros(1)}, r"bias must have shape \(8,\).* got \(1,\)"),
    ({"bias": zeros(8, dtype=torch.complex64)}, r"bias must be .* got .*complex64"),
    ({"dilation": 0}, r"dilation must be at least 1.* got 0"),
    ({"dilation": 2**30}, r"dilation must .* under 2\^31, got 1073741824"),
    ({"residual": zeros(1, 8, 5)}, r"residual must have shape \(2, 8, 5\).* got \(1, 8, 5\)"),
    ({"residual": zeros(2, 8, 5, dtype=torch.float16)}, r"residual must .*float32.* got .*float16"),
    ({"out": zeros(2, 8, 6)}, r"out must have shape \(2, 8, 5\).* got \(2, 8, 6\)"),
    ({"out": zeros(2, 8, 5, dtype=torch.float64)}, r"out must .*float32.* got .*float64"),
    ({"cu_seqlens": ints(0, 5)}, r"cu_seqlens, x must have shape \(1, dim, tokens.* got \(2, 8"),
]
FN_FAULTS = [
    ({"x": zeros(2, 8)}, r"x must have shape .*\(2, 8\)"),
    ({"seq_idx": ints(0, 0, 0, 0, 0)}, r"seq_idx must have shape \(2, 5\).* got \(5,\)"),
    ({"seq_idx": zeros(2, 5)}, r"seq_idx must be .*int32.* got .*float32"),
    ({"seq_idx": zeros(2, 5).int(), "cu_seqlens": ints(0, 5)}, r"seq_idx or cu_seqlens"),
    (
        {"initial_states": zeros(2, 8, 2)},
        r"initial_states must have shape \(2, 8, 3.* got \(2, 8, 2\)",
    ),
    (
        {"final_states_out": zeros(3, 8, 3)},
        r"final_states_out must have shape \(2, 8, 3.* got \(3, 8, 3\)",
    ),
    ({"weight": zeros(8, 4).requires_grad_()}, r"out must be None where a gradient is needed"),
]
UPDATE_FAULTS = [
    ({"conv_state": zeros(1, 8, 3)}, r"conv_state must .*2.* got \(1, 8, 3\)"),
    ({"conv_state": zeros(2, 8, 2)}, r"conv_state must .*3.* got \(2, 8, 2\)"),
    ({"conv_state": zeros(2, 8, 3).long()}, r"conv_state must be .* got .*int64"),
    ({"conv_state_indices": ints(0)}, r"conv_state_indices must have shape \(2,\).* got \(1,\)"),
    ({"write_indices": zeros(2)}, r"write_indices must be .*int32.* got .*float32"),
    ({"has_initial_state": zeros(2)}, r"has_initial_state must be .*bool.* got .*float32"),
    ({"rollback": ints(0, 0), "cache_seqlens": ints(0, 0)}, r"rollback or cache_seqlens"),
]


def assert_refused(function, arguments, fault, message, device):
    arguments = {
        name: value.to(device) if torch.is_tensor(value) else value
        for name, value in (arguments | fault).items()
    }
    outputs = [
        arguments[name] for name in ("out", "final_states_out", "conv_state") if name in arguments
    ]
    before = [output.clone() for output in outputs]
    with pytest.raises(RuntimeError, match=message):
        function(**arguments)
    assert all(map(torch.equal, outputs, before))


def good_arguments(state_name):
    return {
        "x": randn(2, 8, 5),
        "weight": randn(8, 4),
        "out": randn(2, 8, 5),
        state_name: randn(2, 8, 3),
    }


@each_implementation
@pytest.mark.parametrize(("fault", "message"), SHARED_FAULTS + FN_FAULTS)
def test_fn(device, functions, fault, message):
    assert_refused(
        functions.causal_conv1d_fn, good_arguments("final_states_out"), fault, message, device
    )


@each_implementation
@pytest.mark.parametrize(("fault", "message"), SHARED_FAULTS + UPDATE_FAULTS)
def test_update(device, functions, fault, message):
    assert_refused(
        functions.causal_conv1d_update, good_arguments("conv_state"), fault, message, device
    )


@each_implementation
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"conv_state_indices": ints(1, 1)}, "conv_state_indices must not let one sequence write"),
        ({"write_indices": ints(1, -1)}, "write_indices .* must not let one sequence write"),
        ({"conv_state_indices": ints(0, 2)}, "conv_state_indices"),
        (
            {"x": zeros(1, 8, 5), "out": zeros(1, 8, 5), "cu_seqlens": ints(0, 4, 3)},
            "cu_seqlens.* got .*3",
        ),
        (
            {"x": zeros(1, 8, 5), "out": zeros(1, 8, 5), "cu_seqlens": ints(0, 4, 6)},
            "cu_seqlens.*5.* got .*6",
        ),
    ],
)
def test_index_values_on_the_cpu(functions, fault, message):
    assert_refused(
        functions.causal_conv1d_update, good_arguments("conv_state"), fault, message, "cpu"
    )


@each_implementation
def test_other_faults(functions):
    x, weight = randn(2, 8, 5), randn(8, 4)
    with pytest.raises(NotImplementedError, match=r"None, 'silu', .*'swish'.* got 'softsign'"):
        functions.causal_conv1d_fn(x, weight, activation="softsign")
    with pytest.raises(NotImplementedError, match="True"):
        functions.causal_conv1d_update(x, randn(2, 8, 3), weight, None, True)
    with pytest.raises(TypeError, match="two activations"):
        functions.causal_conv1d_fn(x, weight, None, "silu", activation="silu")
    with pytest.raises(TypeError, match="two activations, 'silu' and 'swish'"):
        functions.causal_conv1d_fn(x, weight, None, "silu", "swish")
    with pytest.raises(TypeError, match="return_final_states must be True or False, got 'silu'"):
        functions.causal_conv1d_fn(x, weight, None, None, None, "silu")
    with pytest.raises(RuntimeError, match=r"bcx must have 3 \* dim channels"):
        functions.gated_conv1d_fn(x, weight)


@pytest.mark.parametrize("shape", [(24, 5), (5, 24), (1, 5, 24), (1, 24)], ids=str)
@pytest.mark.parametrize("family", ["causal", "gated", "split"])
@pytest.mark.parametrize("kind", ["fn", "update"])
@pytest.mark.parametrize("route", ["op", "fake", "reference"])
def test_packed_tokens_in_another_shape(route, kind, family, shape):
    name, dim = ("bcx", 8) if family == "gated" else ("x", 24)
    tensors = [zeros(*shape), *[zeros(1, dim, 3)] * (kind == "update"), zeros(dim, 4)]
    device = "meta" if route == "fake" else "cpu"
    function = getattr(
        reference if route == "reference" else causal_conv, f"{family}_conv1d_{kind}"
    )
    options = {"sizes": [8, 16]} if family == "split" else {}
    message = rf"with cu_seqlens, {name} must .* \(1, 24, tokens\), got {re.escape(str(shape))}"
    with pytest.raises(RuntimeError, match=message):
        function(*[t.to(device) for t in tensors], cu_seqlens=ints(0, 5).to(device), **options)


@pytest.mark.parametrize(
    "name",
    [f"{f}_conv1d_{kind}" for f in ("causal", "gated", "split") for kind in ("fn", "update")]
    + ["tree_conv1d"],
)
@each_implementation
def test_an_input_with_its_channels_last(functions, name):
    x, dim = ("bcx", 8) if "gated" in name else ("x", 24)
    tensors = [zeros(2, 10, 24), *[zeros(2, dim, 3)] * ("fn" not in name), zeros(dim, 4)]
    options = {"split": {"sizes": [8, 16]}, "tree": {"parents": zeros(2, 10).long() - 1}}
    with pytest.raises(RuntimeError, match=rf"{x} must .*\(2, 10, 24\)\. Pass {x}\.mT"):
        getattr(functions, name)(*tensors, **options.get(name.partition("_")[0], {}))


def test_an_engine_given_its_packed_tokens_transposed():
    x, weight, pool, boundaries = zeros(8, 5), zeros(8, 4), zeros(2, 8, 8), ints(0, 5)
    with pytest.raises(RuntimeError, match=r"x must have shape \(dim, tokens\).* got \(5, 8\)"):
        vllm.causal_conv1d_fn(x.T, weight, None, pool, boundaries)
    with pytest.raises(RuntimeError, match=r"x must have shape \(tokens, dim\).* got \(8, 5\)"):
        vllm.causal_conv1d_update(x, pool, weight, query_start_loc=boundaries)


def test_a_dimension_of_2_to_the_31(device):
    x = torch.zeros(1, 1, 1, device=device).expand(1, 1, 2**31)
    with pytest.raises(RuntimeError, match=r"x must be under 2\^31.*2147483648"):
        causal_conv1d_fn(x, randn(1, 4, device=device))


@pytest.mark.parametrize("name", ["x", "conv_state", "weight", "conv_state_indices"])
def test_a_tensor_on_another_device(device, name):
    arguments = {
        "x": randn(2, 8),
        "conv_state": randn(2, 8, 3),
        "weight": randn(8, 4),
        "conv_state_indices": ints(0, 1),
    }
    arguments = {key: value.to(device) for key, value in arguments.items()}
    arguments[name] = arguments[name].to("meta" if device == "cpu" else "cpu")
    with pytest.raises(
        RuntimeError, match=f"{'weight' if name == 'x' else name} must be on the device of"
    ):
        causal_conv1d_update(**arguments)


def test_overlap(device):
    memory, weight = randn(2, 8, 12, device=device), randn(8, 4, device=device)
    before, x = memory.clone(), memory[..., :8]
    state = memory[..., 9:]
    refused = {
        "out .* with x": lambda: causal_conv1d_fn(x, weight, out=x),
        "out .* with x,": lambda: causal_conv1d_fn(x, weight, out=memory[..., 1:9]),
        "out .* share memory with x": lambda: causal_conv1d_update(x, state, weight, out=x),
        "out .* with residual": lambda: causal_conv1d_fn(
            x.clone(), weight, residual=x, out=memory[..., 2:10]
        ),
        "final_states_out .* with x": lambda: causal_conv1d_fn(
            x, weight, final_states_out=memory[..., 6:9]
        ),
        "conv_state .* with x": lambda: causal_conv1d_update(memory[..., 10], state, weight),
        "conv_state .* must not overlap": lambda: causal_conv1d_update(
            x, state[:1].expand(2, 8, 3), weight
        ),
        "final_states_out .* with x where a gradient": lambda: causal_conv1d_fn(
            x, weight.clone().requires_grad_(), final_states_out=memory[..., 6:9]
        ),
        "final_states_out .* must not overlap": lambda: causal_conv1d_fn(
            x.clone(),
            weight.clone().requires_grad_(),
            final_states_out=memory.as_strided((2, 8, 3), (96, 1, 1)),
        ),
        "final_states_out .*initial_states": lambda: causal_conv1d_fn(
            x, weight.clone().requires_grad_(), initial_states=state, final_states_out=state
        ),
    }
    for message, call in refused.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    assert_same_bits(memory, before)


@pytest.mark.parametrize(
    "name",
    ["x", "weight", "bias", "conv_state", "cu_seqlens", "conv_state_indices", "write_indices",
     "has_initial_state", "rollback"],
)  # fmt: skip
def test_out_is_held_apart_from_each_tensor_of_the_fullest_call(name):
    arguments = {"x": zeros(1, 8, 5), "weight": zeros(8, 4), "bias": zeros(8)}
    arguments |= {"conv_state": zeros(1, 8, 4), "residual": zeros(1, 8, 5)}
    for index in ("conv_state_indices", "write_indices", "has_initial_state", "rollback"):
        arguments[index] = ints(0).int()
    arguments["cu_seqlens"], out = ints(0, 5).int(), zeros(1, 8, 5)
    causal_conv1d_update(**arguments, out=out)
    given = arguments[name]
    inside = out.view(given.dtype).flatten()[: given.numel()].view(given.shape).copy_(given)
    with pytest.raises(RuntimeError, match=f"out .* must not share memory with {name},"):
        causal_conv1d_update(**arguments | {name: inside}, out=out)


TAPS = {"x": zeros(1, 8, 2), "weight": zeros(8, 4), "bias": zeros(8)}
PREFILL = TAPS | {"cu_seqlens": ints(0, 2), "initial_states": zeros(1, 8, 3)}
PREFILL["final_states_out"] = zeros(1, 8, 3)
STEP = TAPS | {"conv_state": zeros(1, 8, 3), "conv_state_indices": ints(0)}
ENGINE_PREFILL = TAPS | {"x": zeros(8, 2), "conv_states": zeros(1, 8, 3)}
ENGINE_PREFILL |= {"query_start_loc": ints(0, 2), "cache_indices": ints(0)}
GOOD_CALLS = [
    (causal_conv1d_fn, TAPS | {"seq_idx": ints(0, 1)[None]}),
    (causal_conv1d_fn, PREFILL | {"residual": zeros(1, 8, 2), "out": zeros(1, 8, 2)}),
    (causal_conv1d_update, STEP | {"rollback": ints(0), "out": zeros(1, 8, 2)}),
    (causal_conv.split_conv1d_fn, PREFILL | {"sizes": (4, 4)}),
    (causal_conv.split_conv1d_update, STEP | {"sizes": (4, 4)}),
    (
        causal_conv.tree_conv1d,
        STEP | {"parents": ints(-1, 0)[None], "states_out": zeros(1, 2, 8, 3)},
    ),
    (causal_conv.lightconv1d, TAPS | {"weight": zeros(2, 3)}),
    (causal_conv.dynamicconv1d, TAPS | {"weight": zeros(1, 2, 3, 2)}),
    (vllm.causal_conv1d_fn, ENGINE_PREFILL),
    (vllm.causal_conv1d_update, STEP),
    (sglang.causal_conv1d_fn, ENGINE_PREFILL | {"seq_lens_cpu": [2]}),
    (sglang.causal_conv1d_update, STEP),
]


@pytest.mark.parametrize(("function", "arguments"), GOOD_CALLS)
def test_a_list_for_a_tensor_is_named(function, arguments):
    """Where our checks do not come first, torch's dispatcher names it."""
    function(**arguments)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            ours = f"{'the input' if name == 'x' else name} must be a tensor, got list"
            with pytest.raises((TypeError, RuntimeError), match=f"{ours}|argument '{name}'"):
                function(**arguments | {name: value.tolist()})


def test_a_keyword_that_sglang_would_ignore_gets_a_warning():
    with pytest.warns(UserWarning, match="ignores conv_state_indices$"):
        sglang.causal_conv1d_fn(
            **ENGINE_PREFILL, seq_lens_cpu=[2], conv_state_indices=ints(0), metadata=None
        )
