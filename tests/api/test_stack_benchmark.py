"""The benchmark of whole VAEs and codecs, and the publishing of its figures."""

import sys

import benchmark_stacks
import pytest
from benchmarks import headline, stack_figures, video

pytestmark = pytest.mark.not_emulated


def test_a_run_adds_to_the_earlier_results(monkeypatch, tmp_path):
    out, earlier = tmp_path / "stacks.json", {"compiled": {"ms": 2.0, "peak_bytes": None}}
    machine = benchmark_stacks.report.machine()
    stack_figures.write({"machine": machine, "gpu": "CPU", "cases": {"wan": earlier}}, out)
    flags = "--device cpu --tiny --cases wan --variants patched --profile --out"
    monkeypatch.setattr(sys, "argv", ["benchmark_stacks", *flags.split(), str(out)])
    assert benchmark_stacks.main() == 0
    row = stack_figures.read(out)["cases"]["wan"]
    assert row["compiled"] == earlier["compiled"]
    assert row["patched"]["ms"] > 0


def test_a_late_process_is_dropped_and_a_variant_keeps_to_its_cases(monkeypatch, tmp_path):
    out, go = tmp_path / "stacks.json", tmp_path / "go"
    flags = "--device cpu --tiny --cases wan ltx --variants compiled=ltx --compile-seconds 0"
    arguments = [*flags.split(), "--wait-for", str(go), "--out", str(out)]
    monkeypatch.setattr(sys, "argv", ["benchmark_stacks", *arguments])
    monkeypatch.setattr(benchmark_stacks.stacks.time, "sleep", lambda _: go.touch())
    assert benchmark_stacks.main() == 0
    assert go.exists()
    late = {"compiled": {"failure": "not ready in time"}}
    assert stack_figures.read(out)["cases"] == {"ltx": late}


def test_publishing_fills_the_region_of_a_family(tmp_path):
    pytest.importorskip("matplotlib")
    row = {"eager": {"ms": 300, "peak_bytes": 4e9}, "patched": {"ms": 75, "peak_bytes": 3e9}}
    row["compiled"] = {"failure": "not ready in time"}
    results = {"machine": "A machine", "gpu": "GPU", "cases": {"wan": row}}
    stack_figures.write(results, tmp_path / "figures" / "stacks.json")
    page = tmp_path / "benchmarks" / "video.md"
    page.parent.mkdir()
    page.write_text("Before.\n<!-- stacks: video -->\nstale\n<!-- end -->\nAfter.\n")
    stack_figures.publish(tmp_path, {"video": video})
    text = page.read_text()
    assert "| Wan 2.1 decode, 17 x 480 x 832, bf16 | 300 (4.0) | 75.0 (3.0) | 4.00x |  |" in text
    assert "stale" not in text
    assert text.endswith("A machine.\n\n<!-- end -->\nAfter.\n")
    assert (tmp_path / "charts" / "video.png").exists()


@pytest.mark.parametrize("name", benchmark_stacks.FAMILIES)
def test_the_page_agrees_with_the_published_figures(name):
    """If it does not, run scripts/benchmark_stacks.py --publish."""
    results = stack_figures.read(benchmark_stacks.DOCS / "figures" / "stacks.json")
    table = stack_figures.table(results, benchmark_stacks.FAMILIES[name].CASES)
    assert table in (benchmark_stacks.DOCS / "benchmarks" / f"{name}.md").read_text()


def test_the_readmes_chart_finds_the_peers_of_each_model():
    peers = {bar.title.partition(",")[0]: bar.peers for bar in headline.bars(benchmark_stacks.DOCS)}
    assert peers["LTX VAE"].keys() == {"eager", "torch.compile"}
    assert peers["LFM2"].keys() == {"eager", "torch.compile"}
