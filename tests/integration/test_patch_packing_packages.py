"""A packed batch reaches the recurrences of mamba_ssm and fla with its boundaries."""

import itertools
import sys
import types

import pytest
import torch
from support.models import (
    assert_agree,
    build,
    first_mixer,
    import_afresh,
    modeling,
    pair,
    tokens,
)
from support.packing import HYBRIDS, LENGTHS, assert_apart, collated, one_layer, rows_seen
from transformers.integrations import hub_kernels

import causal_conv

pytestmark = pytest.mark.not_emulated


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_stays_in_place_with_packages_that_take_seq_idx(family, monkeypatch):
    def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, dt_bias, dt_limit, seq_idx=None):
        ids = torch.zeros(x.shape[1]) if seq_idx is None else seq_idx[0]
        lengths = ids.unique_consecutive(return_counts=True)[1].tolist()
        pieces = zip(*(tensor.split(lengths, dim=1) for tensor in (x, dt, B, C)), strict=True)
        options = {"D": D, "dt_bias": dt_bias, "dt_softplus": True, "dt_limit": dt_limit}
        return torch.cat([scan(x, dt, A, b, c, chunk_size, **options) for x, dt, b, c in pieces], 1)

    scan, package = modeling(family).mamba2_chunk_scan, types.ModuleType("mamba_ssm")
    combined = types.SimpleNamespace(
        mamba_chunk_scan_combined=mamba_chunk_scan_combined,
        mamba_split_conv1d_scan_combined=lambda *_, seq_idx=None: None,
    )
    package.ops = types.SimpleNamespace(triton=types.SimpleNamespace(ssd_combined=combined))
    plain = build(family, "cpu")
    monkeypatch.setitem(sys.modules, "mamba_ssm", package)
    devices = getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
    monkeypatch.setitem(devices, "mamba_ssm", ("cpu",))
    patched = build(family, "cpu", import_afresh(family, with_compat=True))
    causal_conv.patch(patched)
    rows = rows_seen(patched)
    assert_apart(patched, plain, **collated(plain))
    assert rows == [3 if family == "granitemoehybrid" else 1]


@pytest.fixture
def with_fla(monkeypatch):
    """Qwen3.5's file, bound to a package named fla that has its abilities and lists its calls."""
    pytorch_recurrence, calls = modeling("qwen3_5").torch_chunk_gated_delta_rule, []

    def chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens=None,
    ):
        calls.append((k.shape[2], use_qk_l2norm_in_kernel, cu_seqlens))
        assert cu_seqlens is None or len(q) == 1
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        bounds = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        pieces = [[x[:, a:b] for x in (q, k, v, g, beta)] for a, b in itertools.pairwise(bounds)]
        return torch.cat([pytorch_recurrence(*piece)[0] for piece in pieces], dim=1), None

    fla = types.ModuleType("fla")
    fla.__version__, chunk_gated_delta_rule.__module__ = "0.6.2", "fla.ops"
    rules = types.SimpleNamespace(
        chunk_gated_delta_rule=chunk_gated_delta_rule, fused_recurrent_gated_delta_rule=print
    )
    fla.ops = types.SimpleNamespace(gated_delta_rule=rules)
    monkeypatch.setitem(sys.modules, "fla", fla)
    monkeypatch.setitem(getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}), "fla", ("cpu",))
    return import_afresh("qwen3_5", with_compat=False), calls


@pytest.mark.parametrize(
    "flags", [{}, {"return_seq_idx": True}, {"return_flash_attn_kwargs": True}]
)
def test_fla_gets_the_boundaries_and_the_key_heads_as_they_are(with_fla, flags):
    classes, calls = with_fla
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    plain, patched = build("qwen3_5", "cpu", **layers), pair("qwen3_5", "cpu", classes, **layers)[1]
    assert_apart(patched, plain, **collated(plain, **flags))
    (heads, normalises, first), (_, _, second) = calls
    assert (heads, normalises, first.tolist()) == (2, False, [0, 5, 7, 13])
    assert second is first


def test_fla_gets_several_rows_as_one(with_fla):
    classes, calls = with_fla
    plain, patched = one_layer("qwen3_5", "cpu")[0], one_layer("qwen3_5", "cpu", classes)[1]
    ids = tokens(plain)
    got = patched(ids, position_ids=collated(plain)["position_ids"], use_cache=False).logits
    parts = [plain(part, use_cache=False).logits for part in ids.split(LENGTHS, dim=1)]
    assert_agree({"logits": got}, {"logits": torch.cat(parts, dim=1)})
    assert calls[0][2].tolist() == [0, 5, 7, 13, 18, 20, 26]
    patched(**collated(plain, (9,)), use_cache=False)
    assert calls[1][2] is None


def test_a_compiled_layer_keeps_fla(with_fla):
    classes, calls = with_fla
    torch.compiler.reset()
    layer = first_mixer(one_layer("qwen3_5", "cpu", classes)[1])
    torch.compile(layer, backend="eager")(torch.randn(1, 5, 32))
    assert calls == [(2, False, None)]
