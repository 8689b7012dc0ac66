"""The layers taken from real models, the random calls, and the report of a distribution."""

import random
from functools import partial
from pathlib import Path

import benchmark_layers
import find_cliffs
import pytest
import torch
from benchmarks import figures, general, harness
from benchmarks.conv_models import MODELS, distinct_layers
from benchmarks.general import Layer
from benchmarks.harness import Row, Workload, forward
from benchmarks.results import OURS, Result, Run
from benchmarks.survey import LAYERS, exit_status

pytestmark = pytest.mark.not_emulated


@pytest.mark.parametrize("name", MODELS)
def test_every_model_gives_rows_with_names_of_their_own(name):
    names = [row.name for row in benchmark_layers.rows_of(name)]
    assert len(set(names)) == len(names) >= 6


def test_the_layers_are_those_of_resnet_50():
    layers = distinct_layers(MODELS["ResNet-50"], 2)
    assert layers[0] == Layer((2, 3, 224, 224), (64, 3, 7, 7), (2, 2), (3, 3), 1, (1, 1), False)
    kinds = [benchmark_layers.kind(layer) for layer in layers]
    assert (kinds.count("dense"), kinds.count("1x1"), len(kinds)) == (8, 15, 23)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_layers_workload_has_its_options(monkeypatch, has_bias):
    monkeypatch.setattr(general, "randn", partial(torch.randn, dtype=general.DTYPE))
    monkeypatch.setattr(general, "matrix_flops_per_microsecond", lambda: 1.0)
    layer = Layer((2, 4, 30), (6, 2, 3), (2,), "valid", 2, (5,), has_bias)
    workload = general.workload(layer, channels_last=True, is_backward=True)
    inputs = workload.make_inputs()
    assert inputs[-1].shape == (2, 6, 10)
    gradients = workload.contenders[OURS](*inputs)()
    assert [g.shape for g in gradients] == [layer.input, layer.weight, (6,)][: 2 + has_bias]


def test_the_published_seed_still_draws_its_calls():
    run = Run.read(Path(__file__).parents[2] / "docs" / "figures" / "random.json")
    names = [row.name for row in find_cliffs.random_rows(20270103, 200)]
    published = sorted(result.name for result in run.suites["random"])
    assert published == sorted(names)
    assert len({name.partition(":")[0] for name in names[200:]}) == len(find_cliffs.RARE_KINDS)


@pytest.mark.parametrize("kind", find_cliffs.RARE_KINDS)
def test_all_contenders_agree_on_the_rare_kinds(kind, monkeypatch):
    monkeypatch.setattr(general, "matrix_flops_per_microsecond", lambda: 1.0)
    monkeypatch.setattr(find_cliffs, "DIMS", (8,) * 4)
    monkeypatch.setattr(find_cliffs, "ELEMENTS", (1 << 12,))
    monkeypatch.setattr(find_cliffs, "LONG_WIDTHS", (512,))
    draw = random.Random(0)
    for row in (kind(draw) for _ in range(12)):
        workload, results = row.build(), {}
        assert workload.eager == (kind is find_cliffs.on_the_host)
        for name, contender in {"expected": workload.expected, **workload.contenders}.items():
            torch.manual_seed(0)  # an update writes its inputs
            results[name] = harness.without_tf32(contender(*workload.make_inputs()))
        assert ("FFT" in results) == (kind is find_cliffs.long_filter)
        for name in workload.contenders:
            bound = workload.bound if name == OURS else harness.PEER_BOUND
            assert not harness.mismatch(results[name], results["expected"], bound), (row.name, name)


def test_a_survey_reports_its_groups_and_its_worst_rows_first(monkeypatch, tmp_path, capsys):
    # Each call carries the time that it is said to take.
    monkeypatch.setattr(harness, "time_eager", lambda calls: calls[0].args[0])

    def row(name, ours, theirs):
        def taking(time):
            return lambda x: partial(lambda _: x, time)

        contenders = {OURS: taking(ours), "PyTorch": taking(theirs)}
        workload = Workload(
            lambda: (torch.ones(1),), contenders, forward(torch.clone), partial(abs, 1.0)
        )
        return Row(name, lambda: workload, "PyTorch")

    rows = [row("a: fast", 1, 16), row("b: level", 3, 3), row("a: slow", 8, 2)]
    rows.append(Row("b: broken", lambda: 1 / 0))
    results = LAYERS.run(rows, tmp_path / "layers.json", "cpu")
    stored = Run.read(tmp_path / "layers.json").suites["layers"]
    assert [result.name for result in stored] == ["b: broken", "a: slow", "b: level", "a: fast"]
    printed = capsys.readouterr().out
    assert "| a | 2 | 2.00 | 0.25 | 8.12 | 16.00 | 1 | 1 |" in printed
    assert "| b | 1 | 1.00 | 1.00 | 1.00 | 1.00 | 0 | 0 |" in printed
    assert (exit_status(results), exit_status(results[1:])) == (1, 0)


def test_a_survey_is_published_as_its_distribution(tmp_path):
    (page := tmp_path / "benchmarks.md").write_text("<!-- figures: layers -->\n<!-- end -->\n")
    speedups = {"a, forward: x": 4, "a, backward: x": 0.25, "b, forward: x": 2}
    rows = [Result(name, 1, {OURS: 1}, speedup=value) for name, value in speedups.items()]
    figures.publish(Run("A machine", {"layers": rows}), ["layers"], tmp_path)
    figures.rewrite(tmp_path)
    assert "| **a, all** | 2 | 1.00 | 0.25 | 2.12 | 4.00 | 1 | 1 |" in page.read_text()
    assert "b, all" not in page.read_text()


def test_the_fp32_rows_run_without_tf32(monkeypatch):
    def contender():
        seen = [torch.backends.cudnn.conv.fp32_precision]
        return lambda: [*seen, torch.backends.cudnn.conv.fp32_precision]

    spy = Workload(tuple, {OURS: contender}, contender, abs)
    monkeypatch.setattr(general, "workload", lambda *_: spy)
    assert general.in_full_fp32(False, True).contenders[OURS]()() == ["ieee", "ieee"]
