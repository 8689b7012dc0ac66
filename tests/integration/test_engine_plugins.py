"""`install` and the entry points: in small imitations of the engines, and in any real one here."""

import importlib
import importlib.util
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.short_conv_checks import STEPS, assert_fused_layer_agrees

import causal_conv_plugins
from causal_conv import engines

ROOT = Path(__file__).parents[2]
VLLM_OPS = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
VLLM_LAYER = "vllm.model_executor.layers.mamba.short_conv"
VLLM_REGISTRY = "vllm.model_executor.custom_op"
SGLANG_OPS = "sglang.kernels.ops.mamba.causal_conv1d_triton"
SGLANG_ENTRY = "sglang.srt.layers.attention.mamba.causal_conv1d"
OPS = {"vllm": VLLM_OPS, "sglang": SGLANG_OPS}

IMITATIONS = {
    VLLM_OPS: """
def causal_conv1d_fn(x, weight, bias, conv_states, query_start_loc, cache_indices=None,
    has_initial_state=None, activation="silu", pad_slot_id=-1, null_block_id=0, metadata=None,
    validate_data=False): ...
def causal_conv1d_update(x, conv_state, weight, bias=None, activation=None, conv_state_indices=None,
    num_accepted_tokens=None, query_start_loc=None, max_query_len=-1, null_block_id=0,
    validate_data=False, out=None): ...
""",
    VLLM_REGISTRY: """
import torch
op_registry_oot = {}
class PluggableLayer(torch.nn.Module):
    def __new__(cls):
        return super().__new__(op_registry_oot.get(cls.__name__, cls))
    @staticmethod
    def register_oot(layer, name):
        assert op_registry_oot.setdefault(name, layer) is layer
""",
    VLLM_LAYER: f"""
import torch
from {VLLM_OPS} import causal_conv1d_fn, causal_conv1d_update
from {VLLM_REGISTRY} import PluggableLayer
class ShortConvAttentionMetadata: ...
def get_forward_context(): ...
def is_conv_state_dim_first(): return False
class ShortConv(PluggableLayer):
    def forward_cuda(self, hidden_states, output):
        if get_forward_context().attn_metadata is None:
            return hidden_states
        m = get_forward_context().attn_metadata[self.prefix]
        d, n = m.num_decode_tokens, m.num_decode_tokens + m.num_prefill_tokens
        in_gate, out_gate, x = self.in_proj(hidden_states)[0][:n].chunk(3, 1)
        u, pool, taps = in_gate * x, self.kv_cache[0].transpose(1, 2), self.conv.weight[:, 0]
        ys = [causal_conv1d_update(u[:d], pool, taps, self.conv.bias, None,
            m.state_indices_tensor_d, m.num_accepted_tokens, m.query_start_loc_d)]
        ys.append(causal_conv1d_fn(u[d:].transpose(0, 1), taps, self.conv.bias, pool,
            m.query_start_loc_p, m.state_indices_tensor_p, m.has_initial_states_p, None,
        ).transpose(0, 1))
        if m.checkpoint:
            self._checkpoint_exporter.export(
                m.checkpoint, raw_qkv=u[d:], conv_state=pool, cu_seqlens=m.query_start_loc_p)
        output[:n] = self.out_proj(out_gate * torch.vstack(ys))[0]
""",
    SGLANG_OPS: """
def causal_conv1d_fn(x, weight, bias, conv_states, query_start_loc, seq_lens_cpu,
    cache_indices=None, has_initial_state=None, activation="silu", pad_slot_id=-1,
    validate_data=False, block_table=None, output_split_size=0, **kwargs): ...
def causal_conv1d_update(x, conv_state, weight, bias=None, activation=None, cache_seqlens=None,
    conv_state_indices=None, num_accept_tokens=None, intermediate_conv_window=None,
    intermediate_state_indices=None, retrieve_next_token=None, retrieve_next_sibling=None,
    retrieve_parent_token=None, pad_slot_id=-1, metadata=None, validate_data=False): ...
""",
    SGLANG_ENTRY: """
def causal_conv1d_fn(x, weight, bias=None, query_start_loc=None, cache_indices=None,
    has_initial_state=None, conv_states=None, activation="silu", pad_slot_id=-1, **kwargs): ...
def causal_conv1d_update(x, conv_state, weight, bias=None, activation=None, cache_seqlens=None,
    conv_state_indices=None, pad_slot_id=-1): ...
""",
    **{
        f"{engine}.{model}": f"from {ops} import causal_conv1d_fn as prefill, causal_conv1d_update"
        for engine, ops in OPS.items()
        for model in ("early_model", "late_model")
    },
}


@pytest.fixture
def imitate(tmp_path, monkeypatch):
    """Gives a function that makes the imitations importable, with one of them edited or gone."""

    def write(edited=None, old="", new=None):
        for module, source in IMITATIONS.items():
            path = tmp_path / f"{module.replace('.', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            assert module != edited or old in source
            if module != edited or new is not None:
                path.write_text(source.replace(old, new) if module == edited else source)
        for engine in OPS:
            (tmp_path / engine / "__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in OPS]:
        del sys.modules[name]


def our_lines(caplog):
    return [record for record in caplog.records if record.name.endswith("causal_conv")]


@pytest.mark.parametrize("engine", OPS)
def test_install_rebinds_every_name_once(imitate, caplog, engine):
    imitate()
    caplog.set_level(logging.INFO)
    ours, early = getattr(engines, engine), importlib.import_module(f"{engine}.early_model")
    replaced = ours.install()
    late = importlib.import_module(f"{engine}.late_model")
    for model in (early, late):
        assert model.prefill is ours.causal_conv1d_fn
        assert model.causal_conv1d_update is ours.causal_conv1d_update
    extras = {
        "vllm": [f"{VLLM_LAYER}.ShortConv"],
        "sglang": [f"{SGLANG_ENTRY}.causal_conv1d_fn", f"{SGLANG_ENTRY}.causal_conv1d_update"],
    }
    assert replaced == [
        f"{engine}.early_model.causal_conv1d_update",
        f"{engine}.early_model.prefill",
        f"{OPS[engine]}.causal_conv1d_fn",
        f"{OPS[engine]}.causal_conv1d_update",
        *extras[engine],
    ]
    assert ours.install() == []
    (line,) = our_lines(caplog)
    assert all(name in line.getMessage() for name in replaced)


@pytest.mark.parametrize("engine", OPS)
@pytest.mark.parametrize(
    "edit",
    [
        ("metadata=None,", "metadata=None, first_block=None,"),
        ("activation=None", "activation='silu'"),
        ("def causal_conv1d_update", "def causal_conv1d_step"),
        (),
    ],
    ids=["new_argument", "new_default", "renamed", "moved"],
)
def test_an_unknown_release_is_left_alone(imitate, caplog, engine, edit):
    imitate(OPS[engine], *edit)
    assert getattr(engines, engine).install() == []
    (line,) = our_lines(caplog)
    assert line.levelname == "WARNING"
    assert OPS[engine] in line.getMessage()
    if edit:
        assert sys.modules[OPS[engine]].causal_conv1d_fn.__module__ == OPS[engine]


@pytest.mark.parametrize(
    ("module", "edit"),
    [
        (SGLANG_ENTRY, ("**kwargs", "residual=None")),
        (VLLM_LAYER, ("hidden_states, output", "hidden_states, output, positions")),
        (VLLM_LAYER, ("in_gate * x", "self.norm(in_gate * x)")),
        (VLLM_REGISTRY, ("op_registry_oot = {}", "op_registry_oot = {'ShortConv': int}")),
    ],
)
def test_an_unknown_layer_keeps_its_code_and_gets_our_functions(imitate, caplog, module, edit):
    imitate(module, *edit)
    engine = module.partition(".")[0]
    replaced = getattr(engines, engine).install()
    assert replaced == [f"{OPS[engine]}.causal_conv1d_{name}" for name in ("fn", "update")]
    (line,) = our_lines(caplog)
    assert line.levelname == "WARNING"


def test_an_engine_that_cannot_load_is_an_error(imitate):
    imitate(VLLM_OPS, "def causal_conv1d_fn", "import its_dependency\ndef causal_conv1d_fn")
    with pytest.raises(ModuleNotFoundError, match="its_dependency"):
        engines.vllm.install()


@pytest.mark.parametrize("accelerator", ["cuda", "xpu"])
def test_a_build_without_the_engines_kernels_stands_down(imitate, caplog, monkeypatch, accelerator):
    imitate()
    monkeypatch.setattr(engines._install, "HAS_GPU_KERNELS", accelerator != "cuda")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert engines.sglang.install() == []
    (line,) = our_lines(caplog)
    assert f"no kernels for {accelerator}" in line.getMessage()


@pytest.mark.parametrize("step", STEPS)
def test_the_fused_short_conv(imitate, device, step):
    imitate()
    engines.vllm.install()
    assert_fused_layer_agrees(sys.modules[VLLM_LAYER], step, device)


@pytest.mark.parametrize("engine", OPS)
@pytest.mark.parametrize("value", ["1", "0", ""])
def test_an_entry_point_acts_only_when_asked(imitate, monkeypatch, engine, value):
    imitate()
    monkeypatch.setenv("CAUSAL_CONV_ENGINES", value)
    getattr(causal_conv_plugins, engine)()
    function = importlib.import_module(OPS[engine]).causal_conv1d_fn
    assert (function is getattr(engines, engine).causal_conv1d_fn) == (value == "1")


def run_with_entry_points(script, folder, switch):
    """Runs Python where pyproject.toml's entry points are found, as they are once installed."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    info = folder / "causal_conv-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: causal_conv\nVersion: 0\n")
    sections = [
        f"[{group}]\n{name} = {target}\n"
        for group, points in project["entry-points"].items()
        for name, target in points.items()
    ]
    (info / "entry_points.txt").write_text("".join(sections))
    path = os.pathsep.join([str(folder), str(ROOT), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "CAUSAL_CONV_ENGINES": switch}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.not_emulated
def test_an_entry_point_that_is_not_asked_imports_nothing(tmp_path):
    script = """
import sys
from importlib.metadata import entry_points
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    entry_points(group=group)["causal_conv"].load()()
assert not {"causal_conv", "torch", "vllm", "sglang"} & set(sys.modules)
"""
    run_with_entry_points(script, tmp_path, "")


REAL_ENGINES = {
    "vllm": f"""
from vllm.model_executor.layers.mamba import mamba_mixer2 as early
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn as late
from causal_conv.engines import vllm as ours
for model in (early, late):
    assert model.causal_conv1d_fn is ours.causal_conv1d_fn
    assert model.causal_conv1d_update is ours.causal_conv1d_update
import {VLLM_LAYER} as layer
from support.short_conv_checks import STEPS, assert_fused_layer_agrees
for step in STEPS:
    assert_fused_layer_agrees(layer, step, "cpu")
""",
    "sglang": f"""
import {SGLANG_ENTRY} as entry
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.layers.attention.linear import gdp_backend as late
from causal_conv.engines import sglang as ours
assert entry._causal_conv1d_fn_triton is late.causal_conv1d_fn is ours.causal_conv1d_fn
assert entry._causal_conv1d_update_triton is late.causal_conv1d_update is ours.causal_conv1d_update
assert (entry.causal_conv1d_fn, entry.causal_conv1d_update) == (ours._layer_fn, ours._layer_update)
""",
}


@pytest.mark.not_emulated
@pytest.mark.parametrize("engine", REAL_ENGINES)
def test_a_real_engine_loads_the_plugin(tmp_path, engine):
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}")
    run_with_entry_points(REAL_ENGINES[engine], tmp_path, "1")
