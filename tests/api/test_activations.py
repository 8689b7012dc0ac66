"""Every activation that the build names, on the kernels and the reference, against the oracle."""

import pytest
from support import oracle, randn
from support.calls import Prefill, Update

import causal_conv
from causal_conv import reference
from causal_conv._runtime.checks import ACTIVATIONS


@pytest.mark.parametrize("functions", [causal_conv, reference])
@pytest.mark.parametrize("call", [Prefill, Update])
@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
@pytest.mark.parametrize("width", [4, 20])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "swish"])
def test_values_and_gradients(device, activation, width, layout, call, functions):
    call(activation=activation, width=width, layout=layout).check(device, functions)


def test_the_reference_and_the_oracle_refuse_an_activation_that_they_lack(monkeypatch):
    x, weight = randn(1, 2, 5), randn(2, 3)
    monkeypatch.setattr("causal_conv.reference._causal.ACTIVATIONS", (None, "softsign"))
    with pytest.raises(KeyError, match="softsign"):
        reference.causal_conv1d_fn(x, weight, activation="silu")
    with pytest.raises(KeyError, match="softsign"):
        oracle.convolve(x.numpy(), weight.numpy(), activation="softsign")
