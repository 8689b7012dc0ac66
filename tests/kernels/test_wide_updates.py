"""Decode steps and streaming chunks of wide filters."""

import pytest
import torch
from support import runs_gpu_kernels
from support.calls import Update
from support.wide_calls import check, dim_for, each_core, each_fusion, each_layout


@each_fusion
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize("width", [9, 31, 256, 700])
def test_decode_is_one_launch(device, width, state_layout, fusion):
    for options in (
        {"state_spare": 0},
        {"state_spare": 3, "rollback": [0, 3, 1], "has_initial_state": [1, 1, 0]},
        {"cache_seqlens": [0, 5, 1000], "state_dtype": torch.float32, "dilation": 2},
        {"slots": 5, "conv_state_indices": [4, -1, 4], "write_indices": [0, 1, -1]},
    ):
        call = Update(batch=3, dim=10, width=width, state_layout=state_layout, **options, **fusion)
        assert call.check(device) == ["wide_step"] or not runs_gpu_kernels(device)


@each_layout
@each_fusion
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize(("dim", "width"), [(130, 9), (70, 31), (5, 300)])
def test_streaming_chunks_are_one_launch(device, dim, width, state_layout, fusion, layout):
    sizes = {"dim": dim, "width": width, "layout": layout, "state_layout": state_layout}
    for options in (
        {"seqlen": 3, "state_spare": 6, "rollback": [6, 0], "dtype": torch.float16},
        {"seqlen": 41, "cache_seqlens": [0, 1005], "state_dtype": torch.float32},
        {
            "batch": 1,
            "seqlen": 90,
            "cu_seqlens": [9, 10, 10, 75, 77],
            "conv_state_indices": [3, 1, 0, -1],
        },
        {
            "batch": 1,
            "seqlen": 30,
            "cu_seqlens": [0, 1, 2, 29, 30],
            "has_initial_state": [1, 0, 1, 1],
        },
    ):
        kernels = Update(**sizes, **options, **fusion).check(device)
        assert kernels == ["wide_step"] or not runs_gpu_kernels(device)


@each_layout
@each_core
@pytest.mark.parametrize("memory", [{"rollback": [0, 1, 2, 0, 2]}, {"cache_seqlens": [3] * 5}])
@pytest.mark.parametrize("seqlen", [120, 330])
def test_mixed_prefill_and_decode(device, seqlen, memory, dtype, layout):
    call = Update(
        batch=1,
        dim=dim_for(layout),
        seqlen=seqlen,
        width=20,
        state_spare=2,
        slots=6,
        cu_seqlens=[0, 70, 71, 71, 74, 110],
        conv_state_indices=[4, 0, 2, -1, 5],
        has_initial_state=[1, 1, 1, 1, 0],
        layout=layout,
        dtype=dtype,
        **memory,
    )
    check(call, device)
