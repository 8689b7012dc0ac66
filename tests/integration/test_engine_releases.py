"""The plugins in the engines' own files, as they are and as a later release might change them.

CAUSAL_CONV_ENGINE_SOURCES lists folders of unpacked wheels, and `.ci/engines` fetches some. Once a
folder is listed, nothing is skipped: a file or a signature that has gone missing fails.
"""

import ast
import importlib
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from benchmarks.engines import listed_folders
from support.engine_calls import CALLS, Tensors, assert_follows_the_rules, build, function_of
from support.engine_files import (
    SGLANG_ENTRY,
    SGLANG_OPS,
    VLLM_LAYER,
    VLLM_OPS,
    VLLM_REGISTRY,
    engine_in,
)
from support.entry_points import run_with_entry_points
from support.short_conv_checks import STEPS, assert_fused_layer_agrees

from causal_conv import engines

pytestmark = [
    pytest.mark.not_emulated,
    pytest.mark.skipif(not listed_folders(), reason="needs CAUSAL_CONV_ENGINE_SOURCES"),
]

FUNCTIONS = ["causal_conv1d_fn", "causal_conv1d_update"]
OPS = {"vllm": VLLM_OPS, "sglang": SGLANG_OPS}
PARTS = {
    "vllm": [*(f"{VLLM_OPS}.{name}" for name in FUNCTIONS), f"{VLLM_LAYER}.ShortConv"],
    "sglang": [f"{module}.{name}" for module in (SGLANG_OPS, SGLANG_ENTRY) for name in FUNCTIONS],
}
LOADERS = {
    "vllm": "from vllm.plugins import load_general_plugins as load",
    "sglang": "from sglang.srt.plugins import load_plugins as load",
}
RELEASES = [(e, folder) for folder in listed_folders() for e in OPS if (folder / e).is_dir()]


def releases_of(*names):
    chosen = [pytest.param(e, f, id=f"{e} in {f.name}") for e, f in RELEASES if e in names]
    return pytest.mark.parametrize(("engine", "folder"), chosen)


@pytest.fixture
def load(engine, folder, monkeypatch):
    """Gives a function that makes the engine importable, with any edits."""
    # vLLM's own handler would keep our lines from caplog.
    monkeypatch.setenv("VLLM_CONFIGURE_LOGGING", "0")
    with ExitStack() as stack:
        yield lambda *edits: stack.enter_context(engine_in(folder, *edits))


def install(engine):
    return getattr(engines, engine).install()


def test_each_folder_holds_an_engine():
    assert {folder for _, folder in RELEASES} == set(listed_folders())


@releases_of(*OPS)
def test_the_engines_loader_installs_every_part_and_one_line_shows(engine, folder, tmp_path):
    script = f"""
from pathlib import Path
import causal_conv, torch
from support.engine_files import engine_in
with engine_in(Path({str(folder.resolve())!r})):
    {LOADERS[engine]}
    before = torch.get_rng_state()
    load()
assert torch.equal(torch.get_rng_state(), before) and not torch.cuda.is_initialized()
"""
    lines = run_with_entry_points(script, tmp_path, "1").splitlines()
    (line,) = [line for line in lines if "causal_conv " in line]
    assert line.endswith(f"causal_conv replaced {', '.join(PARTS[engine])}")


@releases_of(*OPS)
def test_a_module_that_was_loaded_before_gets_ours_too(engine, load, caplog):
    load()
    early = importlib.import_module({"vllm": VLLM_LAYER, "sglang": SGLANG_ENTRY}[engine])
    names = FUNCTIONS if engine == "vllm" else [f"_{name}_triton" for name in FUNCTIONS]
    replaced = install(engine)
    assert sorted(replaced) == sorted(PARTS[engine] + [f"{early.__name__}.{n}" for n in names])
    for alias, name in zip(names, FUNCTIONS, strict=True):
        assert getattr(early, alias) is getattr(sys.modules[OPS[engine]], name)
    assert install(engine) == []
    assert len(caplog.messages) == 1


@releases_of(*OPS)
def test_the_engines_names_then_serve_every_call(engine, load, caplog):
    load()
    install(engine)
    for name in (name for name in CALLS if name.startswith(engine)):
        function = function_of(name, sys.modules[OPS[engine]])
        assert_follows_the_rules(name, build(name, Tensors()), function)
    assert len(caplog.messages) == 1


@releases_of("vllm")
@pytest.mark.parametrize("step", STEPS)
def test_the_fused_short_conv(load, step):
    load()
    install("vllm")
    assert_fused_layer_agrees(sys.modules[VLLM_LAYER], step)


@releases_of(*OPS)
def test_no_layer_counts_on_x_being_overwritten(engine, folder):
    """Theirs also write the result into `x`, and ours only return it."""
    calls = 0
    for path in (folder / engine).rglob("*.py"):
        source = path.read_text()
        if "causal_conv1d_" not in source or "warmup" in path.parts:
            continue
        nodes = list(ast.walk(ast.parse(source)))
        dropped = [node.value for node in nodes if isinstance(node, ast.Expr)]
        for node in nodes:
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in FUNCTIONS:
                calls += 1
                has_out = "out" in (keyword.arg for keyword in node.keywords)
                assert has_out or node not in dropped, f"{path}:{node.lineno}"
    assert calls > 10


def with_new_parameter(engine, name="causal_conv1d_update", parameter="reverse=False"):
    """The edit that gives a function one more keyword, and has it answer with its arguments."""

    def edit(source):
        tree = ast.parse(source)
        (function,) = [node for node in tree.body if getattr(node, "name", None) == name]
        (added,) = ast.parse(f"def f(*, {parameter}): return locals()").body
        function.args.kwonlyargs += added.args.kwonlyargs
        function.args.kw_defaults += added.args.kw_defaults
        function.body = added.body
        return ast.unparse(tree)

    return OPS[engine], edit


def with_text(module, old, new):
    def edit(source):
        if old not in source:
            pytest.fail(f"{module} has no {old!r}")
        return source.replace(old, new)

    return module, edit


@releases_of(*OPS)
def test_a_new_optional_parameter_costs_only_the_calls_that_set_it(engine, load, caplog):
    load(with_new_parameter(engine))
    assert install(engine) == PARTS[engine]
    name, update = f"{engine}_decode", sys.modules[OPS[engine]].causal_conv1d_update
    assert_follows_the_rules(name, build(name, Tensors()) | {"reverse": False}, update)
    assert update(**build(name, Tensors()), reverse=True)["reverse"]
    assert "does not know reverse" in caplog.messages[1]


@releases_of("sglang")
def test_a_keyword_that_the_second_prefill_hands_on_is_not_dropped(load):
    load(with_new_parameter("sglang", "causal_conv1d_fn"))
    install("sglang")
    prefill = sys.modules[SGLANG_ENTRY].causal_conv1d_fn
    arguments = build("sglang_prefill", Tensors())
    assert_follows_the_rules("sglang_prefill", arguments | {"reverse": False}, prefill)
    assert prefill(**arguments, reverse=True)["reverse"]


@releases_of(*OPS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_falls_alone(engine, load, caplog, name):
    load(with_new_parameter(engine, name, "stream"))
    left = f"{OPS[engine]}.{name}"
    assert install(engine) == [part for part in PARTS[engine] if part != left]
    (line,) = caplog.messages
    assert f"It left {left}: it requires stream" in line


@releases_of(*OPS)
def test_a_module_that_cannot_load_falls_alone(engine, load, caplog):
    load((PARTS[engine][-1].rpartition(".")[0], lambda _: "import its_dependency"))
    assert install(engine) == PARTS[engine][:2]
    assert "its_dependency" in caplog.messages[0]


@releases_of("vllm")
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(B_d * x_d)", "(C_d * x_d)", "computes something else"),
        ("y = C_p * Bx", "y = C_p + Bx", "computes something else"),
        ("activation=None", "activation='silu'", "computes something else"),
        ("self.conv.bias,", "None,", "computes something else"),
        ("=has_initial_states_p,", "=None,", "computes something else"),
        ("=num_accepted_tokens,", "=num_accepted_tokens.clamp(max=1),", "computes something else"),
        ("y = C_d * Bx", "y = C_d * self.norm(Bx)", "reads norm"),
        ("y = C_d * Bx", "y = C_d * Bx * getattr(attn_metadata, 'gain', 1)", "reads gain"),
        ("y = C_p * Bx", "y = C_p * Bx if num_prefills < 99 else short_conv()", "uses short_conv"),
        ("conv_state_indices=", "reverse=True, conv_state_indices=", "passes reverse"),
        ("        output: torch.Tensor,\n", "        output, positions=None,\n", "forward takes"),
    ],
)
def test_a_short_conv_whose_meaning_has_changed_keeps_its_code(load, caplog, old, new, reason):
    load(with_text(VLLM_LAYER, old, new), with_new_parameter("vllm"))
    assert install("vllm") == PARTS["vllm"][:2]
    assert reason in caplog.messages[0]
    assert sys.modules[VLLM_REGISTRY].op_registry_oot == {}


@releases_of("vllm")
def test_a_short_conv_with_another_padding_slot_keeps_its_code(load):
    load(with_text("vllm.v1.attention.backends.utils", "NULL_BLOCK_ID = 0", "NULL_BLOCK_ID = 1"))
    assert install("vllm") == []


@releases_of("vllm")
def test_a_short_conv_that_is_spelled_otherwise_is_still_fused(load):
    load(
        with_text(VLLM_LAYER, "torch.vstack(", "torch.cat("),
        with_text(VLLM_LAYER, ".transpose(0, 1)", ".t()"),
        with_text(VLLM_LAYER, "conv_state_indices=", "reverse=False, conv_state_indices="),
        with_new_parameter("vllm"),
    )
    assert install("vllm") == PARTS["vllm"]
    assert_fused_layer_agrees(sys.modules[VLLM_LAYER], "mixed_with_drafts")


@releases_of("vllm")
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_forward_of_another_plugin_is_still_called(load, monkeypatch, when):
    load()
    module = importlib.import_module(VLLM_LAYER)
    if when == "after":
        install("vllm")
    module.ShortConv.forward_cuda = lambda self, hidden_states, output: "another's"
    install("vllm")
    layer = module.ShortConv.__new__(module.ShortConv)
    torch.nn.Module.__init__(layer)
    layer.prefix = "layer"
    context = SimpleNamespace(attn_metadata={"layer": object()})
    monkeypatch.setattr(module, "get_forward_context", lambda: context)
    assert layer.forward_cuda(None, None) == "another's"


@releases_of("vllm")
def test_the_class_of_another_plugin_stays(load, caplog):
    load()
    importlib.import_module(VLLM_REGISTRY).op_registry_oot["ShortConv"] = torch.nn.Identity
    assert install("vllm") == PARTS["vllm"][:2]
    assert "torch.nn.modules.linear has replaced it" in caplog.messages[0]
