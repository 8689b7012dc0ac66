"""The soak of a `Stream` notices the faults that it is there for."""

import sys

import pytest
import soak

from causal_conv import Stream

pytestmark = pytest.mark.not_emulated


def test_a_leak_and_a_slot_that_is_not_reset(monkeypatch, capsys):
    leaked = []
    monkeypatch.setattr(Stream, "reset", lambda *_: leaked.extend([] for _ in range(50)))
    monkeypatch.setattr(soak, "_REPORTS", 3)
    monkeypatch.setattr(sys, "argv", ["soak", "--device", "cpu", "--tiny", "--steps", "30"])
    assert soak.main() == 1
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert "python_objects grew" in verdict
    assert "differs from its long call" in verdict
