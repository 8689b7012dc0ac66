"""PyTorch's tools, each as one call."""

import io
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode


def close(got, expected):
    """Loose enough for TF32, which torch's convolutions use on a GPU."""
    torch.testing.assert_close(got, expected, rtol=5e-3, atol=5e-3, check_device=False)


HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="torch has dropped TorchScript")


def saved_and_loaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    file.seek(0)
    return torch.jit.load(file)


def run_in_onnx(model, example, x, dynamo, is_dynamic=True):
    """Exports with a free batch and last axis. Returns the results for `x`, and the ops' names."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    axes = {0: "batch", x.dim() - 1: "length"} if is_dynamic else {}
    if dynamo:
        pytest.importorskip("onnxscript")
        free = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": (free,) if free else None, "verbose": False}
    else:
        options = {"dynamic_axes": {"x": axes}}
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.onnx")
        torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo, **options)
        nodes = onnx.load(path).graph.node
        results = runtime.InferenceSession(path).run(None, {"x": x.cpu().numpy()})
    assert {node.domain for node in nodes} == {""}
    return [torch.from_numpy(result) for result in results], [node.op_type for node in nodes]


def count_flops(call):
    """Forward, and backward."""
    with FlopCounterMode(display=False) as forward:
        y = call()
    with FlopCounterMode(display=False) as backward:
        if y.requires_grad:
            y.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


class Wrapped(torch.Tensor):
    """Like a quantised or a masked tensor, it has no memory, and knows only torch's ops."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        options = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def unwrap(cls, values):
        return tree_map_only(cls, lambda wrapper: wrapper.inner, values)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.namespace != "aten":
            raise NotImplementedError(op)
        return tree_map_only(torch.Tensor, cls, op(*cls.unwrap(args), **cls.unwrap(kwargs or {})))
