"""The benchmark's checks, its comparison with a baseline, and the publishing of its figures."""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import benchmark
import pytest
import torch
from benchmarks import SUITES, families, figures, harness, light, peers
from benchmarks.harness import Floor, Row, Workload, forward
from benchmarks.results import OURS, WITHOUT, BadResults, Result, Run
from benchmarks.survey import SURVEYS
from support import with_gradients
from torch._functorch import config as aot_config

from causal_conv import reference

DOCS = Path(__file__).parents[2] / "docs"
ROW = "cpu_decode/batch 1 fp32"

pytestmark = pytest.mark.not_emulated


@pytest.fixture
def run_benchmark(monkeypatch, tmp_path):
    """Runs the script with a clock on which every call takes 100 microseconds."""
    monkeypatch.setattr(harness, "time_eager", lambda calls: 100.0)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", *map(str, arguments), "--out", str(tmp_path)])
        return benchmark.main()

    return run


@pytest.fixture
def docs(tmp_path):
    regions = [
        f"<!-- figures: {name} -->\nold\n<!-- end -->\n" for name in ("cpu_decode", "decode")
    ]
    (tmp_path / "benchmarks.md").write_text("Prose.\n".join(regions))
    return tmp_path


def decode_run(times, gpu="H100"):
    rows = [
        Result(row.name, 1.0, dict(times), host_time="eager" in row.name)
        for row in SUITES["decode"].rows
    ]
    return Run(gpu, {"decode": rows}, gpu, "2.11", {"fla": "0.6"})


def test_the_page_agrees_with_the_published_figures():
    """If it does not, run scripts/publish_figures.py."""
    runs = figures.published(DOCS)
    assert {"short", "decode", "wide", "general"} <= runs.keys() <= set(figures.suites_in(DOCS))
    # A family's count of lines may go stale, or every edit of a kernel would fail this test.
    lines = re.compile(r"^(\| `\w+` \|) \d+", re.MULTILINE)
    for page in figures.pages(DOCS).values():
        assert lines.sub(r"\1", figures.with_tables(page, runs)) == lines.sub(r"\1", page)
    for suite in runs.keys() - SURVEYS - {"families"}:  # A new family shows as not timed.
        names = [row.name for row in runs[suite].suites[suite]]
        assert names == [row.name for row in SUITES[suite].rows]


@pytest.mark.parametrize(("factor", "failing"), [(1, []), (1.025, [OURS]), (1.5, [OURS, "peer"])])
def test_we_are_held_to_a_tighter_bound_than_the_peers(monkeypatch, factor, failing):
    monkeypatch.setattr(harness, "time_eager", lambda calls: 1.0)
    off = forward(lambda x: (x.float() * factor).bfloat16())
    workload = Workload(
        lambda: (torch.randn(1000).bfloat16(),),
        {OURS: off, "peer": off},
        forward(torch.clone),
        Floor(1000, torch.bfloat16, 2),
    )
    result = harness.measure(Row("row", lambda: workload), "cpu", lambda name: True)
    assert list(result.failures) == failing
    assert bool(Run("", {"suite": [result]}).wrong_rows()) == bool(failing)


def test_a_row_that_raises_fails_the_run_after_the_others(run_benchmark, monkeypatch, tmp_path):
    rows = [Row("broken", lambda: 1 / 0), SUITES["cpu_decode"].rows[0]]
    monkeypatch.setitem(SUITES, "mixed", harness.Suite(rows, "cpu", mean_share=True))
    assert run_benchmark("mixed") == 1
    broken, timed = Run.read(tmp_path / "results.json").suites["mixed"]
    assert "ZeroDivisionError" in broken.failures[OURS]
    assert timed.microseconds[OURS] == 100
    assert "| mean share |  | 100% |" in (tmp_path / "results.md").read_text()


def test_every_family_has_a_row_that_shows_its_gain():
    declared = [
        name
        for path in families.GPU_SOURCES.glob("*/family.cuh")
        for name in re.findall(r'kName = "(\w+)"', path.read_text())
    ]
    assert sorted(declared) == sorted(family.name for family in families.FAMILIES if family.rows)
    for family in families.FAMILIES:
        assert all(any(families.GPU_SOURCES.glob(pattern)) for pattern in family.files.split())


def test_the_table_of_families_names_the_gain_and_the_next_in_line():
    times = {OURS: 2.0, WITHOUT: 5.0, "PyTorch": 9.0}
    kernels = {OURS: ["tap_masks", "decode"], WITHOUT: ["tap_masks", "update"]}
    table = families.table([Result("decode: batch 1", 1.0, times, kernels=kernels)])
    assert "| batch 1 | 2.0 | 5.0 | 9 | 2.50x | `update` |" in table
    assert "| batch 64 | not timed |" in table


def test_a_row_records_its_kernels(run_benchmark, tmp_path, capsys):
    assert run_benchmark(ROW, "--without", "decode") == 1
    assert "decode serves none of these rows" in capsys.readouterr().err
    (result,) = Run.read(tmp_path / "results.json").suites["cpu_decode"]
    (kernel,) = result.kernels[OURS]
    assert kernel.endswith("_step")
    assert f"| {kernel} |" in (tmp_path / "results.md").read_text()
    assert WITHOUT not in result.microseconds


def test_the_speedup_is_over_the_fastest_baseline():
    result = Result("row", 1.0, {OURS: 2.0, "vllm": 8.0, "sglang": 6.0, "other": 1.0})
    result.compare_with(("vllm", "sglang", "absent"))
    assert result.speedup == 3


@pytest.mark.parametrize("seqlen", [1, 3, 12, peers.LONGEST_BAND + 1])
@pytest.mark.parametrize("dynamic", [False, True])
def test_fairseqs_form_is_the_same_convolution(seqlen, dynamic):
    x, dy = torch.randn(2, 3, 8, seqlen, dtype=torch.float64)
    inputs = x, torch.randn((3, 2, 5, seqlen) if dynamic else (2, 5), dtype=x.dtype)
    exact = reference.dynamicconv1d if dynamic else reference.lightconv1d
    torch.testing.assert_close(
        *(with_gradients(f, inputs, dy) for f in (peers.fairseq_conv1d, exact))
    )


@pytest.mark.parametrize("keyword", ["cu_seqlens", "seq_idx", "initial_states"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_light_rows_with_sequences(dynamic, keyword):
    workload = light.heads(700, 1, 3, "backward", dynamic, sequences=keyword)
    inputs = workload.make_inputs()
    got = workload.contenders[OURS](*inputs)()
    assert not harness.mismatch(got, workload.expected(*inputs)(), workload.bound)


@pytest.mark.parametrize("length", [12, peers.LONGEST_BAND + 1])
@pytest.mark.parametrize("dynamic", [False, True])
def test_fairseqs_form_is_a_peer_in_one_graph(length, dynamic, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    workload = light.beside_fairseq(length, 1, 3, "backward", dynamic=dynamic)
    inputs = workload.make_inputs()
    with aot_config.patch(donated_buffer=False):  # The peer sets it, and would leave it so.
        got = workload.contenders[light.FAIRSEQ](*inputs)()
    assert not harness.mismatch(got, workload.expected(*inputs)(), harness.PEER_BOUND)


def test_a_nan_is_a_mismatch():
    assert harness.mismatch(torch.tensor([1, torch.nan]), torch.ones(2), harness.PEER_BOUND)


@pytest.mark.parametrize(("before", "status"), [(97.5, 0), (96.5, 1)])
def test_a_loss_of_over_three_percent_fails(run_benchmark, tmp_path, capsys, before, status):
    """The baseline is in the first release's form, and in the file that the run writes over."""
    times = {"batch 1 bf16": 200, "batch 1 fp32": before}
    rows = [
        {"name": name, "target": None, "floor": 1, "microseconds": {OURS: time}}
        for name, time in times.items()
    ]
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"machine": "", "suites": {"cpu_decode": rows}}))
    assert run_benchmark("cpu_decode", "--baseline", path) == status
    compared = [line for line in capsys.readouterr().out.splitlines() if "| cpu_decode/" in line]
    assert compared[0] == f"| {ROW} | {before:.2f} | 100.00 | {100 / before:.3f} |"
    assert [line.count("not timed") for line in compared] == [0, 0, 1, 1]


def test_the_published_figures_serve_as_a_baseline():
    assert Run.read_all(DOCS / "figures") == list(figures.published(DOCS).values())


def test_a_useless_baseline_is_refused(run_benchmark, tmp_path):
    path = tmp_path / "baseline.json"
    path.write_text("[]")
    with pytest.raises(BadResults, match="is not a benchmark's results"):
        run_benchmark(ROW, "--baseline", path)
    decode_run({OURS: 2.0}).write(path)
    with pytest.raises(SystemExit, match="has none of the rows"):
        run_benchmark(ROW, "--baseline", path)


def test_a_run_fills_its_own_region(run_benchmark, docs):
    assert run_benchmark("cpu_decode") == 0
    figures.publish(Run.read(docs / "results.json"), ["cpu_decode"], docs)
    figures.rewrite(docs)
    filled, untouched = (docs / "benchmarks.md").read_text().split("Prose.\n")
    assert "| batch 16 bf16 | 100 | 100 (100%) | 100 (100%) | 1.00x |" in filled
    assert f"torch {torch.__version__}" in filled
    assert "old\n" not in filled
    assert untouched == "<!-- figures: decode -->\nold\n<!-- end -->\n"


@pytest.mark.parametrize(("gpu", "kept"), [("H100", ["fla"]), ("H200", [])])
def test_peers_that_were_left_out_keep_their_times_on_the_same_gpu(docs, gpu, kept):
    figures.publish(decode_run({OURS: 2.0, "fla": 5.0}), ["decode"], docs)
    figures.publish(decode_run({OURS: 3.0}, gpu), ["decode"], docs)
    run = figures.published(docs)["decode"]
    assert run.kept_peers == list(run.versions) == kept
    assert ("another run" in figures.caption(run)) == bool(kept)
    for row in run.suites["decode"]:
        assert row.microseconds == {OURS: 3.0} | dict.fromkeys([] if row.host_time else kept, 5.0)


def test_partial_or_wrong_results_are_not_published(docs):
    run = decode_run({OURS: 2.0})
    with pytest.raises(BadResults, match="Missing or unknown: mixed call"):
        figures.publish(
            replace(run, suites={"decode": run.suites["decode"][:-1]}), ["decode"], docs
        )
    with pytest.raises(BadResults, match="no suite 'short'"):
        figures.publish(run, ["decode", "short"], docs)
    run.suites["decode"][0].failures[OURS] = "result 0 is wrong"
    with pytest.raises(BadResults, match="decode/batch 1: result 0 is wrong"):
        figures.publish(run, ["decode"], docs)
    assert figures.published(docs) == {}
