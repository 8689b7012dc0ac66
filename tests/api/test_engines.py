"""The engines' functions, against a model of the engines' rules."""

import pytest
import torch
from support import assert_gaps_untouched, assert_same_bits, kernels_run, runs_gpu_kernels
from support.engine_calls import (
    CALLS,
    DIM,
    SLOTS,
    SPARE,
    Tensors,
    assert_follows_the_rules,
    buffers_of,
    build,
    function_of,
)
from support.guards import guarded_allocations
from torch.testing import assert_close

import causal_conv
from causal_conv.engines import sglang, vllm

VARIANTS = {
    "bf16": {},
    "fp16_width_2_columns_adjacent": {
        "dtype": torch.float16,
        "width": 2,
        "pool_layout": "channel_first",
    },
    "fp32_states_width_7": {"state_dtype": torch.float32, "width": 7},
    "fp32_odd_pitch_width_3": {"dtype": torch.float32, "width": 3, "pool_layout": "odd_pitch"},
    "width_11": {"width": 11},
    "fp64": {"dtype": torch.float64},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CALLS)
def test_a_call_follows_the_rules(device, name, variant):
    arguments = build(name, Tensors(device, **VARIANTS[variant]))
    assert_follows_the_rules(name, arguments, guarded_allocations()(function_of(name)))
    assert_gaps_untouched(next(iter(buffers_of(arguments).values())))


@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_tuned_launch(gpu_kernels, name, layout):
    arguments = build(name, Tensors(gpu_kernels, pool_layout=layout))
    with kernels_run() as kernels:
        function_of(name)(**arguments)
    assert len(kernels) == 1, kernels
    assert not kernels[0].startswith("generic")


@pytest.mark.parametrize(("planes", "launches"), [(1, 1), (4, 1), (6, 2), (12, 3)])
def test_a_launch_takes_four_planes(device, planes, launches):
    name = "sglang_prefill_in_planes"
    arguments = build(name, Tensors(device)) | {"output_split_size": DIM // planes}
    with kernels_run() as kernels:
        assert_follows_the_rules(name, arguments, guarded_allocations()(function_of(name)))
    assert len(kernels) == launches, kernels


@pytest.mark.not_emulated
@pytest.mark.parametrize("name", CALLS)
def test_torch_does_nothing_but_allocate_and_slice(device, name):
    arguments = build(name, Tensors(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function_of(name)(**arguments)
    ops = [event.name for event in profile.events() if "::" in event.name]
    assert sum(op.startswith("causal_conv::") for op in ops) == 1
    free = ("causal_conv::", "aten::empty", "aten::slice", "aten::as_strided")
    assert [op for op in ops if not op.startswith(free)] == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_explain_names_the_kernels_and_writes_nothing(device, name):
    arguments, untouched = (build(name, Tensors(device)) for _ in range(2))
    plan = causal_conv.explain(function_of(name), **arguments)
    assert_close(buffers_of(arguments), buffers_of(untouched), rtol=0, atol=0)
    with kernels_run() as kernels:
        function_of(name)(**arguments)
    assert (plan.kernel, plan.backward_kernel) == (" + ".join(kernels), None)
    assert plan.flops == 2 * 4 * arguments["x"].numel()


@pytest.mark.parametrize("name", CALLS)
def test_a_result_is_laid_out_like_x_and_buffers_are_marked(name):
    arguments = build(name, Tensors())
    arguments["weight"].requires_grad_()
    versions = {key: buffer._version for key, buffer in buffers_of(arguments).items()}
    y = function_of(name)(**arguments)
    with pytest.raises(RuntimeError, match="an engine's function has no gradient"):
        y.sum().backward()
    assert all(arguments[key]._version > version for key, version in versions.items())
    if "planes" in name:
        assert y.is_contiguous()
    elif "out" not in arguments:
        assert y.stride() == torch.empty_like(arguments["x"]).stride()


def test_drafts_that_are_accepted_give_the_bits_of_one_prefill(device):
    t = Tensors(device)
    layer, prompt, slot = t.layer(), t.tokens(10), t.ints([4])
    pool = layer.pop("conv_state")
    first = vllm.causal_conv1d_fn(
        prompt.T, *layer.values(), pool, t.bounds(10), slot, t.ints([0], torch.bool)
    )
    inputs, outputs, accepted = [prompt], [first.T], 1
    for drafted, kept in [(4, 2), (SPARE + 1, SPARE + 1), (1, 1), (3, 1), (2, 2)]:
        x = t.tokens(drafted)
        y = vllm.causal_conv1d_update(
            x, pool, *layer.values(), True, slot, t.ints([accepted]), t.bounds(drafted)
        )
        inputs, outputs, accepted = [*inputs, x[:kept]], [*outputs, y[:kept]], kept
    whole = causal_conv.causal_conv1d_fn(torch.cat(inputs).T[None], **layer, activation="silu")
    assert_same_bits(torch.cat(outputs), whole[0].T)


@pytest.mark.parametrize(
    "changes",
    [{"conv_state_indices": None}, {"null_block_id": -1}],
    ids=lambda changes: next(iter(changes)),
)
def test_slot_0_can_be_live_in_vllm(device, changes):
    arguments = build("vllm_decode", Tensors(device)) | {"x": Tensors(device).tokens(4)}
    y = assert_follows_the_rules("vllm_decode", arguments | changes)
    assert y.any(1).all()


@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
@pytest.mark.parametrize("name", [n for n in CALLS if n.startswith("vllm") and "prefill" not in n])
def test_enable_pdl_changes_no_result(device, name, layout):
    call = build(name, Tensors(device, pool_layout=layout))
    assert_follows_the_rules(name, call | {"enable_pdl": True})


@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
def test_enable_pdl_still_waits_for_x_and_the_pool(gpu, layout):
    """In a graph, each step starts while the one before still writes both."""

    def run(call, **options):
        ys = [call["x"]]
        for _ in range(100):
            ys.append(vllm.causal_conv1d_update(**call | {"x": ys[-1]}, **options))
        return torch.stack(ys), call["conv_state"]

    calls = [build("vllm_packed_drafts", Tensors(gpu, pool_layout=layout)) for _ in range(2)]
    for call in calls:
        call["weight"] /= 8  # so that the values stay finite
    expected = run(calls[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = run(calls[1], enable_pdl=True)
    graph.replay()
    for result, exact in zip(got, expected, strict=True):
        assert_same_bits(result, exact)


def test_vllms_packed_update_needs_no_counts(device):
    arguments = build("vllm_packed_drafts", Tensors(device))
    assert_follows_the_rules("vllm_packed_drafts", arguments | {"num_accepted_tokens": None})


def test_vllms_decode_can_overwrite_x(device):
    arguments = build("vllm_decode", Tensors(device))
    assert_follows_the_rules("vllm_decode", arguments | {"out": arguments["x"]})


def test_the_links_that_sglang_captures_with_hang_every_token_from_the_root(device):
    arguments = build("sglang_trees", Tensors(device))
    arguments["retrieve_next_token"].zero_(), arguments["retrieve_next_sibling"].zero_()
    assert_follows_the_rules("sglang_trees", arguments)


def test_sglangs_windows_need_no_rows(device):
    arguments = build("sglang_trees", Tensors(device))
    assert_follows_the_rules("sglang_trees", arguments | {"intermediate_state_indices": None})


@pytest.mark.parametrize("name", ["vllm_decode", "sglang_trees"])
def test_an_empty_batch(device, name):
    arguments = build(name, Tensors(device))
    assert_follows_the_rules(name, arguments | {"x": arguments["x"][:0]})


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("sglang_prefill")])
def test_sglangs_second_prefill(device, name):
    assert_follows_the_rules(name, build(name, Tensors(device)), sglang._layer_fn)


def test_sglangs_second_prefill_takes_a_batch_and_needs_no_pool(device):
    t = Tensors(device)
    layer, x = t.layer("conv_states"), t.tokens(3, 7).mT
    y = assert_follows_the_rules("sglang_prefill", layer | {"x": x}, sglang._layer_fn)
    filters = layer["weight"], layer["bias"]
    assert_same_bits(sglang._layer_fn(x, *filters), y)
    packed = sglang._layer_fn(torch.cat(list(x), 1), *filters, t.bounds(7, 7, 7))
    assert_same_bits(packed, torch.cat(list(y), 1))
    with pytest.raises(RuntimeError, match="conv_states must be given"):
        sglang._layer_fn(x, *filters, cache_indices=t.ints([0, 1, 2]))


def test_sglangs_second_update_also_keeps_a_ring(device):
    t = Tensors(device)
    assert_follows_the_rules("sglang_decode", build("sglang_decode", t), sglang._layer_update)
    ring = {"cache_seqlens": t.ints([0, 6, 13])}
    ours, theirs = (build("sglang_chunks_without_indices", t) | ring for _ in range(2))
    assert_same_bits(sglang._layer_update(**theirs), causal_conv.causal_conv1d_update(**ours))
    assert_same_bits(theirs["conv_state"], ours["conv_state"])
    with pytest.raises(RuntimeError, match="pad_slot_id must be negative"):
        sglang._layer_update(**theirs, pad_slot_id=2)


def shorten(tensor):
    return tensor[:2]


# (call, the argument at fault, what is made of it)
REFUSALS = [
    ("vllm_prefill", "pad_slot_id", lambda _: 3),
    ("vllm_prefill", "conv_states", lambda _: None),
    ("vllm_prefill", "conv_states", lambda pool: pool[..., :2]),
    ("vllm_prefill", "conv_states", lambda pool: pool[:1].expand_as(pool)),
    ("vllm_prefill", "cache_indices", shorten),
    ("vllm_prefill", "cache_indices", torch.Tensor.float),
    ("vllm_prefill", "has_initial_state", shorten),
    ("vllm_prefill", "query_start_loc", lambda _: None),
    ("vllm_prefill", "query_start_loc", lambda bounds: bounds[None]),
    ("vllm_prefill", "query_start_loc", torch.Tensor.short),
    ("vllm_prefill", "x", lambda x: x[None]),
    ("vllm_prefill", "weight", shorten),
    ("vllm_prefill", "activation", lambda _: "relu"),
    ("vllm_decode", "conv_state_indices", shorten),
    ("vllm_decode", "conv_state_indices", lambda slots: slots[0]),
    ("vllm_decode", "x", lambda x: x[0]),
    ("vllm_decode_by_table_into_out", "out", shorten),
    ("vllm_decode_by_table_into_out", "out", torch.Tensor.float),
    ("vllm_drafts", "conv_state", lambda pool: pool[..., :4]),
    ("vllm_drafts", "num_accepted_tokens", shorten),
    ("vllm_drafts", "num_accepted_tokens", torch.Tensor.bool),
    ("vllm_packed_drafts_in_a_padded_table", "out", torch.t),
    ("sglang_prefill", "output_split_size", lambda _: DIM - 1),
    ("sglang_prefill", "output_split_size", lambda _: -DIM),
    ("sglang_decode", "cache_seqlens", lambda _: torch.zeros(4, dtype=torch.int32)),
    ("sglang_drafts", "num_accept_tokens", shorten),
    ("sglang_trees", "retrieve_next_token", lambda _: None),
    ("sglang_trees", "retrieve_next_sibling", lambda _: None),
    ("sglang_trees", "retrieve_next_sibling", shorten),
    ("sglang_trees", "retrieve_parent_token", torch.Tensor.float),
    ("sglang_trees", "retrieve_parent_token", lambda parents: parents[:1].expand_as(parents)),
    ("sglang_trees", "intermediate_state_indices", shorten),
    ("sglang_trees", "intermediate_conv_window", lambda windows: windows[:, :2]),
    ("sglang_trees", "intermediate_conv_window", lambda windows: windows[0]),
    # Only a chain's tokens agree on what a shared column holds.
    (
        "sglang_trees",
        "intermediate_conv_window",
        lambda w: w.new_zeros(6, DIM, 8).unfold(2, 3, 1).transpose(1, 2),
    ),
]


@pytest.mark.parametrize(("name", "fault", "change"), REFUSALS)
def test_a_bad_argument_is_named_and_nothing_is_written(device, name, fault, change):
    arguments, untouched = (build(name, Tensors(device)) for _ in range(2))
    with pytest.raises(RuntimeError, match=rf"causal_conv: .*\b{fault}\b"):
        function_of(name)(**arguments | {fault: change(arguments.get(fault))})
    assert_close(buffers_of(arguments), buffers_of(untouched), rtol=0, atol=0)


def test_packed_tokens_cannot_be_overwritten(device):
    arguments = build("vllm_packed_drafts", Tensors(device))
    with pytest.raises(RuntimeError, match="out is written, so it must not share memory with x"):
        vllm.causal_conv1d_update(**arguments, out=arguments["x"])


def test_a_gpu_without_kernels_is_an_error(gpu, monkeypatch):
    monkeypatch.setattr("causal_conv._runtime.extension.HAS_GPU_KERNELS", False)
    monkeypatch.setattr("causal_conv._causal.steps.HAS_GPU_KERNELS", False)
    monkeypatch.setattr("causal_conv._runtime.extension._warned_of_cpu_build", True)
    with pytest.raises(RuntimeError, match="x must be on a device that this build has kernels"):
        vllm.causal_conv1d_update(**build("vllm_decode", Tensors(gpu)))


# (call, the index tensor, the entry for sequence 0 that is spoilt, its bad values)
BAD_VALUES = [
    ("vllm_prefill", "cache_indices", 0, [SLOTS, 2**31 - 1]),
    ("vllm_decode", "conv_state_indices", 0, [SLOTS]),
    ("vllm_drafts", "num_accepted_tokens", 0, [-1, -(2**31), SPARE + 2]),
    ("vllm_packed_drafts", "num_accepted_tokens", 0, [-1, 2**31 - 1]),
    ("sglang_drafts", "num_accept_tokens", 0, [-1, SPARE + 2]),
    ("sglang_trees", "conv_state_indices", 0, [SLOTS]),
    ("sglang_trees", "intermediate_state_indices", 0, [-1, 6]),
    ("sglang_trees", "retrieve_next_token", (0, 2), [-2, 1, 2, 6, 2**32 + 3]),
    ("sglang_trees", "retrieve_next_sibling", (0, 5), [5, 6, -(2**63)]),
]


def assert_only_sequence_0_is_lost(name, arguments, as_padding, fault):
    """On a GPU it gives NaN where padding gives 0. The CPU names the fault, and writes nothing."""
    if not runs_gpu_kernels(arguments["x"].device.type):
        with pytest.raises(RuntimeError, match=fault):
            function_of(name)(**arguments)
    else:
        live = as_padding | {key: buffer.clone() for key, buffer in buffers_of(as_padding).items()}
        served = function_of(name)(**live)
        as_padding["cache_indices" if "prefill" in name else "conv_state_indices"][0] = -1
        expected = function_of(name)(**as_padding)
        with guarded_allocations():
            y = function_of(name)(**arguments)
        lost = y.isnan()
        assert lost.any()
        assert not expected[lost].any()
        assert_same_bits(y[~lost], served[~lost])
    assert_close(buffers_of(arguments), buffers_of(as_padding), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "fault", "entry", "values"), BAD_VALUES)
def test_a_bad_index_harms_no_other_sequence(device, name, fault, entry, values):
    for value in values:
        arguments, as_padding = (build(name, Tensors(device)) for _ in range(2))
        arguments[fault][entry] = value
        assert_only_sequence_0_is_lost(name, arguments, as_padding, rf"{fault}\[0")


def test_more_packed_drafts_than_a_slot_holds(device):
    name = "vllm_packed_drafts"
    arguments, as_padding = (build(name, Tensors(device)) for _ in range(2))
    for a in (arguments, as_padding):
        a["query_start_loc"][1] += 1
    assert_only_sequence_0_is_lost(name, arguments, as_padding, "conv_state must have 9 columns")


def test_the_cpu_names_unsorted_boundaries_and_shared_slots():
    if runs_gpu_kernels("cpu"):
        pytest.skip("the GPU kernels cannot raise")
    for fault, value in [("query_start_loc", 99), ("cache_indices", 3)]:
        arguments = build("vllm_prefill", Tensors())
        arguments[fault][1] = value
        with pytest.raises(RuntimeError, match=fault):
            vllm.causal_conv1d_fn(**arguments)


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_replays_a_call_with_other_indices(gpu, name):
    arguments = build(name, Tensors(gpu))
    indices = {
        key: (value, value.clone())
        for key, value in arguments.items()
        if isinstance(value, torch.Tensor) and not value.is_floating_point()
    }
    for tensor, _ in indices.values():
        tensor.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function_of(name)(**arguments)
    for turn in (0, 1, 2):
        for key, (tensor, values) in indices.items():
            is_slots = key in ("cache_indices", "conv_state_indices")
            turned = torch.where(values > 0, (values + turn - 1) % (SLOTS - 1) + 1, values)
            tensor.copy_(turned if is_slots else values)
        arguments["x"].normal_()
        assert_follows_the_rules(name, arguments, lambda **_: graph.replay() or y)
