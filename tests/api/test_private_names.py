"""A private name that torch drops costs its fast route, and no more."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import without_private_name

import causal_conv
from causal_conv._runtime import torch_private

pytestmark = pytest.mark.not_emulated


def test_without_each_name(device):
    in_c = re.findall(r'_in_c\(\s*"(\w+)"', Path(torch_private.__file__).read_text())
    assert len(in_c) > 10
    paths = [
        *(f"torch._C:{name}" for name in in_c),
        "torch.autograd.forward_ad:_current_level",
        "torch._subclasses.functional_tensor:FunctionalTensorMode",
    ]
    root = str(Path(causal_conv.__file__).parents[1])
    result = subprocess.run(
        [sys.executable, without_private_name.__file__, device, *paths],
        capture_output=True,
        text=True,
        # With this, asking for a GPU does not start CUDA, which a fork could not use.
        env={**os.environ, "PYTHONPATH": root, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
    )
    assert result.stdout.split() == paths, result.stderr


def test_the_base_of_a_view_without_the_compilers_helper(monkeypatch):
    monkeypatch.delattr("torch._higher_order_ops.auto_functionalize.get_base")
    pool = torch.zeros(2, 3)
    assert torch_private.traced_base(pool[1]) is pool
    assert torch_private.traced_base(pool) is None
