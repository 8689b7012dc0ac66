"""A few small calls that reach every GPU kernel: what scripts/sanitize.sh runs by default."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import EMULATED, has_tensor_cores, kernels_run, randn
from support.calls import Prefill, Update
from support.conv_calls import Conv, has_tma
from support.dense_calls import Dense
from support.engine_calls import Tensors, assert_follows_the_rules, build
from support.head_calls import HeadCall
from support.split_calls import Split, SplitUpdate
from support.tree_calls import Tree

CF, CL = "channel_first", "channel_last"
IMAGE_LAYOUTS = ["contiguous", "channels_last"]
FP32, FP64 = torch.float32, torch.float64
STATES = {"initial_spare": 0, "final_spare": 0}
DOCUMENTS = {"batch": 1, "seqlen": 129, "seq_idx": [t // 50 - (t == 7) for t in range(129)]}
POOL = {"batch": 1, "seqlen": 90, "cu_seqlens": [0, 1, 1, 70, 88], "slots": 5}
SLOTS = {"conv_state_indices": [4, 0, 2, -1]}
IN_TF32 = Conv((1, 8, 3, 4, 5), 16, (2, 2, 3), dtype=FP32, tf32=True, layout="contiguous")


def calls_in(layout):
    for width in (4, 7):
        yield Prefill(layout=layout, width=width, seqlen=301)
        yield Prefill(layout=layout, width=width, gated=True, dtype=FP32)
        yield Prefill(layout=layout, width=width, dim=7, batch=1, seqlen=263)
        yield Prefill(layout=layout, width=width, residual=True, **DOCUMENTS, **STATES)
        yield Update(layout=layout, width=width, **POOL, **SLOTS)
    yield Prefill(layout=layout, seqlen=264)
    yield Prefill(layout=layout, gated=True, batch=1, seqlen=1045, cu_seqlens=[0, 1009, 1040])
    yield Prefill(layout=layout, dilation=3, **STATES)
    yield Prefill(layout=layout, dilation=32, seqlen=264)
    yield Prefill(layout=layout, dtype=FP64, **STATES)
    yield Update(layout=CL, state_layout=layout)
    yield Update(layout=layout, seqlen=3)
    yield Update(layout=layout, dtype=FP64)
    for width, dtype in [
        (31, torch.bfloat16),
        (73, torch.bfloat16),
        (130, torch.float16),
        (256, torch.bfloat16),
        (300, torch.bfloat16),
        (20, FP32),
    ]:
        yield Prefill(layout=layout, width=width, dtype=dtype, batch=1, seqlen=530)
    yield Prefill(layout=layout, width=40, weight_dtype=FP32, activation=None, seqlen=530)
    yield Prefill(layout=layout, width=17, **DOCUMENTS, **STATES)
    yield Update(layout=layout, width=17, **POOL, **SLOTS)
    yield Prefill(layout=layout, width=17, **STATES)
    yield Update(layout=layout, width=17)
    heads = {"layout": layout, "sizes": (256, 96, 8), "l2norm": (256, 96, None)}
    yield Split(**heads, **DOCUMENTS, **STATES)
    yield SplitUpdate(**heads, **POOL, **SLOTS)
    yield SplitUpdate(**heads)
    yield Split(**heads, width=5)
    yield Tree(layout=layout, pool_layout=layout, order=(0, 1, 2, 3))
    yield Tree(layout=layout, seqlen=8)
    yield Tree(layout=layout, seqlen=65)
    yield Update(layout=layout, state_layout=CF, dilation=20, seqlen=5)
    yield Prefill(layout=layout, dilation=9, seqlen=5, **STATES)
    yield Update(layout=layout, dilation=9, seqlen=5)
    yield HeadCall(layout=layout, seqlen=24, filter_order="fairseq")
    yield HeadCall(layout=layout, dim=6, filter_order="contiguous", **STATES)
    yield HeadCall(layout=layout, dtype=FP64, filter_order="contiguous")


def convs_in(layout):
    yield Conv((2, 3, 77), 3, (7,), padding=3, groups=3, layout=layout)
    yield Conv((2, 4, 5, 24), 4, (3, 3), 2, 1, groups=4, layout=layout)
    yield Conv((2, 4, 5, 24), 4, (7, 7), 1, 3, groups=4, layout=layout)
    yield Conv((2, 6, 8, 8), 6, (5, 5), 1, 2, groups=6, layout=layout)
    yield Conv((2, 4, 5, 24), 4, (2, 3), 2, 1, groups=4, layout=layout)
    yield Conv((2, 4, 5, 24), 4, (3, 7), 1, 3, groups=4, layout=layout)
    yield Conv((2, 1, 5, 24), 32, (3, 3), 2, 1, layout=layout)
    yield Conv((2, 4, 17, 11), 4, (9, 3), padding=1, groups=4, layout=layout)
    for height in (5, 15):
        yield Conv((2, 144, height, 8), 140, (1, 1), groups=2, layout=layout)
    yield Conv((2, 3, 9, 13), 136, (4, 4), 4, 1, layout=layout)
    yield Conv((2, 16, 6, 7), 20, (3, 3), 2, 1, layout=layout)
    yield Conv((2, 32, 4, 5), 48, (1, 2), 3, groups=8, layout=layout)
    yield replace(IN_TF32, tf32=False, layout=layout)
    yield Conv((2, 4, 5, 6), 6, (2, 3), groups=2, dtype=FP64, layout=layout)


# A matrix product's name goes on with its units, tile and loader, which test_gemm.py checks.
KERNELS = {
    "device": "reduce_partial_sums transpose",
    "short": """
        tap_masks decode update update[usual] update[edges] tree tree[usual]
        channel_last_forward channel_last_backward
        channel_first_forward channel_first_forward[masked]
        channel_first_backward channel_first_backward[masked]
        channel_first_flat channel_first_any_forward channel_first_any_backward
        channel_first_phases_backward edges_backward unread_columns
        split_decode split_update split_forward split_backward""",
    "wide": """
        wide_timeline wide_cuts wide_documents wide_states wide_step
        wide_register_forward wide_register_backward wide_tensor_forward wide_tensor_backward""",
    "dynamic": """
        banded_dynamic_forward banded_dynamic_short_forward banded_dynamic_backward
        banded_dynamic_dinitial
        strided_dynamic_forward strided_dynamic_dx strided_dynamic_dweight""",
    "strips": "strips strips_input_gradient strips_weight_gradient",
    "direct": "pack_filter_rows direct direct_weight_gradient",
    "gemm": """
        pack_filters store_rows gemm gemm_weight_gradient reduce_weight_gradient
        copy gather planes tma tma_planes tma_lines stack_rows redo_nans [boxes] [epilogue]""",
    "prologue": "prologue prologue_strided fill_unserved",
    "generic": """
        count_padding generic_parents generic_tree
        generic_forward generic_edges generic_dz generic_backward generic_initial_gradients
        generic_filter_gradients generic_norm generic_norm_backward generic_copy
        generic_dynamic_forward generic_dynamic_dx generic_dynamic_dweight generic_dynamic_dbias
        generic_dynamic_dinitial generic_conv generic_weight_gradient fill_zeros""",
}


def test_the_list_is_that_of_the_sources():
    """A kernel's name is the only string without a space or a digit in a launcher's file."""
    found = {}
    gpu = Path(__file__).parents[2] / "csrc/gpu"
    for path in gpu.glob("*/**/*.cu"):
        names = re.findall(r'"([a-z_]+(?:\[[a-z]+\])?|\[[a-z]+\])"', path.read_text())
        found.setdefault(path.relative_to(gpu).parts[0], set()).update(names)
    assert found == {family: set(names.split()) for family, names in KERNELS.items()}


def dense_update_with_padding(device):
    call = Dense((2, 16, 5), 3, (3,))
    (x, weight, bias), _ = call.tensors(device)
    pool, slots = randn(2, 16, 2, dtype=call.dtype, device=device), torch.tensor([1, -1])
    with kernels_run() as kernels:
        y = call.function(kind="update")(x, pool, weight, bias, conv_state_indices=slots.to(device))
    assert not y[1].any()
    return kernels


def test_every_kernel(gpu_kernels):
    calls = [*calls_in(CF), *calls_in(CL), *convs_in("contiguous"), *convs_in("channels_last")]
    calls.append(Prefill(layout="time_slice", seqlen=530))
    calls.append(Prefill(layout="time_slice", gated=True, **DOCUMENTS, **STATES))
    for layout, width in [(CF, 7), (CF, 35), (CL, 7), (CL, 35)]:
        dynamic = {"layout": layout, "width": width, "filter_order": "contiguous", **STATES}
        calls.append(HeadCall(**dynamic, **DOCUMENTS))
        calls.append(HeadCall(**dynamic, batch=1, seqlen=136, cu_seqlens=[0, 5, 80, 130]))
    calls += [Update(layout=CF, seqlen=1 << 15), IN_TF32]
    calls += [Dense((2, 32, 70), 3, (3,), prologue="elu", layout=x) for x in IMAGE_LAYOUTS]
    kernels = [kernel for call in calls for kernel in call.check(gpu_kernels)]
    kernels += dense_update_with_padding(gpu_kernels)
    names = (re.split(r"_[a-z0-9]+_\d+_", kernel.removesuffix("[boxes]")) for kernel in kernels)
    ran = {part for parts in names for part in parts}
    with kernels_run() as kernels:
        assert_follows_the_rules("sglang_trees", build("sglang_trees", Tensors(gpu_kernels, 9)))
    ran.update(kernels)
    left_out = {"[boxes]", "[epilogue]", "tma_lines", "stack_rows", "redo_nans"}  # tested below
    if not has_tensor_cores():
        left_out |= {"wide_tensor_forward", "wide_tensor_backward", *KERNELS["dynamic"].split()[:4]}
    left_out |= set() if has_tma() else {"tma", "tma_planes"}
    # The op layer makes this copy with torch's kernel.
    assert ran - {"copy_gradient"} == set(" ".join(KERNELS.values()).split()) - left_out


@pytest.mark.parametrize("layout", IMAGE_LAYOUTS)
def test_stores_by_tma(gpu_kernels, layout):
    """These stand apart, since initcheck calls what they wrote uninitialised."""
    kernels = Conv((1, 32, 8, 8), 32, (1, 1), layout=layout).check(gpu_kernels)
    assert sum(kernel.endswith("[boxes]") for kernel in kernels) == (3 if has_tma() else 0)


BY_TMA = {
    "[boxes]": replace(IN_TF32, layout="channels_last"),
    "[epilogue]": Dense((2, 32, 70), 64, (1,), prologue="elu", residual=True),
    "tma_lines": Conv((1 if EMULATED else 99, 16, 1010), 16, (5,), layout="channels_last"),
    "stack_rows": Conv((2, 3, 3, 2, 9), 32, (3, 3, 3), (2, 1, 1), (1, 2, 1), (1, 2, 1)),
    "redo_nans": Conv((1 if EMULATED else 70, 16, 66, 126), 2, (3, 3), layout="channels_last"),
}


@pytest.mark.parametrize("name", BY_TMA)
def test_other_products_by_tma(gpu_kernels, name):
    if not has_tma():
        pytest.skip("needs TMA")
    assert any(name in kernel for kernel in BY_TMA[name].check(gpu_kernels))
