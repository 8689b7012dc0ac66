"""What the plugins do that needs no engine. test_engine_releases.py has them meet the real ones."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from support import kernels_run, runs_gpu_kernels
from support.engine_calls import DIM, SPARE, Tensors
from support.entry_points import run_with_entry_points
from support.short_conv_checks import STEPS, metadata_of

import causal_conv_plugins
from causal_conv import engines
from causal_conv.engines import _install, _vllm_short_conv


def ours(x, scale=1, null_block_id=0):
    return "ours", x, scale, null_block_id


@pytest.fixture
def install(monkeypatch):
    """Gives a function that installs `ours` in an engine whose `step` has these parameters."""

    def install_over(parameters):
        engine = ModuleType("toy")
        monkeypatch.setitem(sys.modules, "toy", engine)
        exec(f"def step({parameters}): return 'theirs'", vars(engine))
        for _ in range(2):  # The second finds nothing to do.
            _install.install_parts("toy", _install.function_parts("toy", step=ours))
        return engine.step

    return install_over


def test_a_known_signature_pays_for_no_wrapper(install, caplog):
    assert install("x, scale=1, null_block_id=0") is ours
    assert caplog.messages == ["causal_conv replaced toy.step"]
    assert caplog.records[0].levelname == "WARNING"


@pytest.mark.parametrize(
    ("parameters", "arguments", "keywords", "expected"),
    [
        ("x, null_block_id=0", (5, 7), {}, (5, 1, 7)),
        ("x, null_block_id=0, scale=1", (5, 7), {"scale": 2}, (5, 2, 7)),
        ("x, new=None, scale=1, null_block_id=0", (5, None, 2), {}, (5, 2, 0)),
        ("x, scale=1, null_block_id=0, *, new=1000", (), {"x": 5, "new": int("1000")}, (5, 1, 0)),
        ("x, scale=1, null_block_id=0, **more", (5,), {"new": None}, (5, 1, 0)),
    ],
)
def test_arguments_are_read_as_the_engine_would(
    install, caplog, parameters, arguments, keywords, expected
):
    assert install(parameters)(*arguments, **keywords) == ("ours", *expected)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("new", ["new=0", "*, new=0", "**more"])
def test_a_call_that_sets_an_unknown_parameter_is_the_engines(install, caplog, new):
    step = install(f"x, scale=1, null_block_id=0, {new}")
    for value in (1, "0", torch.zeros(()), torch.zeros(2)):
        assert step(5, new=value) == "theirs"
    assert step(5)[0] == "ours"
    assert caplog.messages[1:] == [
        "causal_conv does not know new, so calls that set it run the engine's toy.step"
    ]


@pytest.mark.parametrize("new", ["new=0", "*more"])
def test_so_is_one_that_sets_it_by_position(install, new):
    assert install(f"x, scale=1, null_block_id=0, {new}")(5, 1, 0, 1) == "theirs"


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ("x, new, scale=1, null_block_id=0", "it requires new"),
        ("x, scale=2, null_block_id=0", "the default of scale has become 2"),
        ("y=None, scale=1, null_block_id=0", "step has no parameter x"),
        ("x, scale=1, **more", "step has no parameter null_block_id"),
    ],
)
def test_a_function_with_other_rules_is_left(install, caplog, parameters, reason):
    assert install(parameters).__code__.co_name == "step"
    assert f"replaced nothing. It left toy.step: {reason}" in caplog.messages[0]


@pytest.mark.parametrize("accelerator", ["cuda", "xpu"])
def test_a_build_without_the_engines_kernels_replaces_nothing(
    install, caplog, monkeypatch, accelerator
):
    monkeypatch.setattr(_install, "HAS_GPU_KERNELS", accelerator != "cuda")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert install("x, scale=1, null_block_id=0") is not ours
    assert f"no kernels for {accelerator}" in caplog.messages[0]


def test_an_absent_engine_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModuleNotFoundError, match="vllm"):
        engines.vllm.install()


@pytest.mark.parametrize("name", STEPS)
def test_the_fused_gates_take_one_launch_a_phase(device, name):
    t, (decodes, prompts, has_drafts, _) = Tensors(device, 3, torch.float32), STEPS[name]
    step = SimpleNamespace(**metadata_of(t, decodes, prompts, has_drafts, False))
    weight, bias = t.stored(DIM, 3), t.stored(DIM)
    layer = SimpleNamespace(conv=SimpleNamespace(weight=weight[:, None], bias=bias))
    bcx, pool = t.stored(sum(decodes + prompts), 3 * DIM), t.stored(9, 2 + SPARE, DIM).mT
    in_gate, out_gate, x = bcx.chunk(3, dim=1)
    decoded, prefilled = (in_gate * x).split([sum(decodes), sum(prompts)])
    expected_pool = pool.clone()
    if decodes:
        decoded = engines.vllm.causal_conv1d_update(
            decoded, expected_pool, weight, bias, None, step.state_indices_tensor_d,
            step.num_accepted_tokens, step.query_start_loc_d,
        )  # fmt: skip
    if prompts:
        prefilled = engines.vllm.causal_conv1d_fn(
            prefilled.T, weight, bias, expected_pool, step.query_start_loc_p,
            step.state_indices_tensor_p, step.has_initial_states_p, None,
        ).T  # fmt: skip

    with kernels_run() as kernels:
        y = _vllm_short_conv.convolve(layer, bcx, pool, step)
    torch.testing.assert_close(y, out_gate * torch.cat([decoded, prefilled]))
    assert torch.equal(pool, expected_pool)
    if runs_gpu_kernels(device):
        assert len(kernels) == bool(decodes) + bool(prompts)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("value", ["1", "0", ""])
def test_an_entry_point_acts_only_when_asked(monkeypatch, engine, value):
    calls = []
    monkeypatch.setattr(getattr(engines, engine), "install", lambda: calls.append(engine))
    monkeypatch.setenv("CAUSAL_CONV_ENGINES", value)
    getattr(causal_conv_plugins, engine)()
    assert calls == [engine] * (value == "1")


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
