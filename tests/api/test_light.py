"""lightconv1d and dynamicconv1d, as their callers see them."""

import pytest
import torch
from support import DTYPES, assert_same_bits, kernels_run, runs_gpu_kernels
from support.head_calls import FILTER_ORDERS, HeadCall

import causal_conv
from causal_conv import dynamicconv1d, explain, lightconv1d, reference

each_kind = pytest.mark.parametrize("order", [None, "fairseq"], ids=["light", "dynamic"])
each_implementation = pytest.mark.parametrize(
    "functions", [causal_conv, reference], ids=["kernels", "reference"]
)


def function_of(order, functions=causal_conv):
    return functions.dynamicconv1d if order else functions.lightconv1d


@each_kind
@each_implementation
@pytest.mark.parametrize("layout", ["megatron", "channel_first", "odd_pitch", "time_slice"])
def test_every_padding(device, layout, functions, order):
    for width in (1, 3, 8, 9):
        for padding_l in (None, *range(width)):
            call = HeadCall(
                seqlen=24, width=width, padding_l=padding_l, layout=layout, filter_order=order
            )
            call.check(device, functions)


@each_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_dtypes_are_independent(device, dtype, weight_dtype, order):
    for width in (4, 17):
        call = HeadCall(width=width, dtype=dtype, weight_dtype=weight_dtype, filter_order=order)
        call.check(device)


@each_kind
@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
@pytest.mark.parametrize(("dim", "heads"), [(8, 8), (8, 1), (15, 5), (12, 6), (72, 3)])
def test_heads(device, dim, heads, layout, order):
    for width in (3, 17):
        call = HeadCall(
            dim=dim, heads=heads, width=width, layout=layout, filter_order=order, bias=width == 3
        )
        call.check(device)


@each_kind
@each_implementation
@pytest.mark.parametrize("shape", [(0, 8, 5), (2, 0, 5), (2, 8, 0), (2, 8, 1), (1, 8, 2)])
def test_empty_and_short(device, shape, functions, order):
    sizes = dict(zip(("batch", "dim", "seqlen"), shape, strict=True))
    for width, padding_l in [(3, None), (3, 1), (31, None), (31, 15)]:
        call = HeadCall(**sizes, width=width, padding_l=padding_l, filter_order=order)
        call.check(device, functions)


PACKINGS = {
    "rows": {},
    "seq_idx": {"seq_idx": [-1] * 3 + [0] * 9 + [1, 0, -1] + [2] * 20 + [-1] * 2 + [-1] * 37},
    "cu_seqlens": {"batch": 1, "cu_seqlens": [1, 3, 3, 20, 35]},
}


@each_kind
@each_implementation
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("width", [1, 4, 12])
def test_packing_and_states(device, width, packing, functions, order):
    for options in (
        {"padding_l": width // 2},
        {"initial_spare": 0, "final_spare": 0},
        {"initial_spare": 2, "state_dtype": torch.float32},
        {"final_spare": 3, "state_layout": "channel_first"},
    ):
        call = HeadCall(width=width, filter_order=order, **PACKINGS[packing], **options)
        call.check(device, functions)


@each_kind
@pytest.mark.parametrize("width", [4, 31])
def test_states_advance_in_place(device, width, order):
    call = HeadCall(dim=32, width=width, dtype=torch.float32, filter_order=order)
    x, weight, bias, _ = call.inputs(device)
    function, states, chunks = function_of(order), call.states(0, device), []
    expected, last = function(x, weight, bias, initial_states=states, return_final_states=True)
    for tokens in (slice(0, 1), slice(1, 1), slice(1, 4), slice(4, 36), slice(36, 37)):
        filters = weight[..., tokens] if order else weight
        with kernels_run() as kernels:
            y = function(
                x[..., tokens], filters, bias, initial_states=states, final_states_out=states
            )
        chunks.append(y)
    torch.testing.assert_close(torch.cat(chunks, 2), expected)
    assert_same_bits(states, last)
    if runs_gpu_kernels(device):
        light = ["update" if width <= 8 else "wide_step"]
        assert kernels == (["strided_dynamic_forward", "wide_states"] if order else light)


@each_kind
@pytest.mark.not_emulated
@pytest.mark.parametrize("packing", PACKINGS)
def test_states_under_compile(device, packing, order):
    call = HeadCall(filter_order=order, **PACKINGS[packing])
    *inputs, dy = call.inputs(device)
    inputs = [tensor.requires_grad_() for tensor in (*inputs, call.states(0, device))]
    keywords = call.packing(device)[0] | {"return_final_states": True}

    def run(function):
        out = call.states(1, device)
        y, states = function(
            *inputs[:3], initial_states=inputs[3], final_states_out=out, **keywords
        )
        return y, out, *torch.autograd.grad((y, states), inputs, (dy, torch.ones_like(states)))

    compiled = torch.compile(function_of(order), fullgraph=True, backend="aot_eager")
    for ours, eager in zip(run(compiled), run(function_of(order)), strict=True):
        assert_same_bits(ours.detach(), eager.detach())


@each_kind
@pytest.mark.not_emulated
@pytest.mark.parametrize("past", [0, 3])
def test_the_ops_of_programs_that_were_exported_earlier(device, past, order):
    *inputs, dy = HeadCall(filter_order=order).inputs(device)
    x, weight, bias = (tensor.detach() for tensor in inputs)
    kind, skipped = ("dynamic", past) if order else ("light", 0)
    arguments = (x, weight[..., skipped:], bias, None, past)
    y = function_of(order)(*(tensor.requires_grad_() for tensor in inputs))[..., past:]
    assert_same_bits(getattr(torch.ops.causal_conv, f"{kind}_forward")(*arguments), y.detach())
    dx, dweight, dbias = torch.autograd.grad(y, inputs, dy[..., past:])
    got = getattr(torch.ops.causal_conv, f"{kind}_backward")(dy[..., past:], *arguments)
    torch.testing.assert_close(got, (dx, dweight[..., skipped:], dbias))


@pytest.mark.parametrize("order", FILTER_ORDERS)
def test_filter_gradient_is_laid_out_like_the_filters(device, order):
    x, weight, bias, dy = HeadCall(filter_order=order, layout="channel_last").inputs(device)
    y = dynamicconv1d(x, weight.requires_grad_(), bias)
    assert y.stride() == x.stride()
    assert torch.autograd.grad(y, weight, dy)[0].stride() == weight.stride()


def test_one_filter_for_every_token_is_lightconv(device):
    x, weight, bias, _ = HeadCall(dtype=torch.float32).inputs(device)
    repeated = weight[None, :, :, None].expand(x.shape[0], -1, -1, x.shape[2])
    torch.testing.assert_close(dynamicconv1d(x, repeated, bias), lightconv1d(x, weight, bias))


@each_kind
@pytest.mark.not_emulated
def test_second_derivatives_and_opcheck(device, order):
    call = HeadCall(dim=4, seqlen=5, width=3, dtype=torch.float64, filter_order=order)
    inputs = [tensor.requires_grad_() for tensor in call.inputs(device)[:3]]
    assert torch.autograd.gradgradcheck(function_of(order), inputs, fast_mode=True)
    states, ids = call.states(1, device).requires_grad_(), torch.tensor([[0, 0, 1, 1, -1]] * 2)
    options = (states, ids.to(device), None, None, bool(order), 2, None)
    torch.library.opcheck(torch.ops.causal_conv.heads_forward.default, (*inputs, *options))


@each_kind
@pytest.mark.not_emulated
def test_compiles_without_a_graph_break(device, order):
    function = function_of(order)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for seqlen in (20, 33):
        *inputs, dy = HeadCall(seqlen=seqlen, width=9, filter_order=order).inputs(device)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        ours, eager = compiled(*inputs, padding_l=4), function(*inputs, padding_l=4)
        assert torch.equal(ours, eager)
        gradients = (torch.autograd.grad(y, inputs, dy) for y in (ours, eager))
        assert all(torch.equal(a, b) for a, b in zip(*gradients, strict=True))


@each_kind
def test_explain(device, order):
    x, weight, bias, _ = HeadCall(filter_order=order).inputs(device)
    explanation = explain(function_of(order), x, weight, bias)
    assert "forward" in explanation.kernel
    assert explanation.backward_kernel not in (None, "none")
    assert explanation.flops == 2 * x.numel() * 7
    assert explanation.bytes == 2 * (2 * x.numel() + weight.numel() + bias.numel())


@each_kind
@each_implementation
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": lambda x: x[0]}, "x must have shape"),
        ({"x": lambda x: x.int()}, "x must be"),
        ({"x": lambda x: x[:, :15]}, "heads that divides dim = 15"),
        ({"weight": lambda w: w[None]}, "weight must have shape"),
        ({"weight": lambda w: w.narrow(w.dim() // 2, 0, 0)}, "width from 1 to 4096"),
        ({"bias": lambda b: b[:2]}, r"bias must have shape \(16,\)"),
        ({"padding_l": lambda _: 7}, "padding_l must be from 0 to width - 1 = 6, got 7"),
        ({"padding_l": lambda _: -1}, "padding_l must be from 0"),
    ],
)
def test_bad_input(device, change, message, functions, order):
    x, weight, bias, _ = HeadCall(filter_order=order).inputs(device)
    given = {"x": x, "weight": weight, "bias": bias, "padding_l": None}
    given |= {name: alter(given[name]) for name, alter in change.items()}
    with pytest.raises(RuntimeError, match=message):
        function_of(order, functions)(**given)


@each_implementation
def test_filters_for_other_tokens_are_refused(device, functions):
    x, weight, _, _ = HeadCall(filter_order="fairseq").inputs(device)
    with pytest.raises(RuntimeError, match=r"weight must have shape \(2, 2, 7, 37\)"):
        functions.dynamicconv1d(x, weight[..., 1:])


@each_kind
@each_implementation
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding_l": 3, "initial_states": (2, 16, 6)}, "padding_l must be width - 1 = 6 in"),
        ({"padding_l": 3, "final_states_out": (2, 16, 6)}, "padding_l must be width - 1 = 6 in"),
        ({"padding_l": 3, "return_final_states": True}, "padding_l must be width - 1 = 6 in"),
        ({"initial_states": (2, 16, 5)}, "initial_states must have shape"),
        ({"final_states_out": (3, 16, 6)}, "final_states_out must have shape"),
        ({"seq_idx": [[0] * 36] * 2}, r"seq_idx must have shape \(2, 37\)"),
        ({"cu_seqlens": [0, 37]}, r"with cu_seqlens, x must have shape \(1, dim, tokens\)"),
        ({"cu_seqlens": [0, 37], "seq_idx": [[0] * 37] * 2}, "give seq_idx or cu_seqlens"),
    ],
)
def test_bad_packing_and_states(device, options, message, functions, order):
    x, weight, bias, _ = HeadCall(filter_order=order).inputs(device)
    makers = {tuple: x.new_zeros, list: lambda values: torch.tensor(values, device=device)}
    given = {name: makers.get(type(v), lambda v: v)(v) for name, v in options.items()}
    with pytest.raises(RuntimeError, match=message):
        function_of(order, functions)(x, weight, bias, **given)
