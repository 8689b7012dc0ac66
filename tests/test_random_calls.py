"""Any mix of sizes, strides, dtypes and options gives the oracle's values."""

import pytest
from hypothesis import given, settings
from strategies import prefills, updates

from causal_conv import reference


@settings(max_examples=400)
@given(call=prefills())
def test_prefill(device, call):
    call.check(device)


@settings(max_examples=400)
@given(call=updates())
def test_update(device, call):
    call.check(device)


@pytest.mark.not_emulated
@settings(max_examples=150)
@given(call=updates())
def test_reference_update(device, call):
    assert call.check(device, reference) == []


@pytest.mark.not_emulated
@settings(max_examples=150)
@given(call=prefills())
def test_reference_prefill(device, call):
    assert call.check(device, reference) == []
