"""Stores an exported program for a release's script, with what it must compute."""

from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import causal_conv


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return torch.autograd.grad(sum(y.sin().sum() for y in function(*inputs)), leaves)


def store(folder, name, function, *inputs, with_backward=False, exact=None):
    """Writes NAME.pt2, and NAME.pt with (inputs, outputs, the inputs after the call).

    `function` takes the package or `exact`, which is its reference by default, and then `inputs`.
    `with_backward` adds NAME_backward, a program that holds the ops of the gradients.
    """
    ours, exact = (
        partial(function, each) for each in (causal_conv, exact or causal_conv.reference)
    )
    _store(folder / name, ours, exact, inputs)
    if with_backward:
        traced = make_fx(lambda *given: gradients(ours, *given), tracing_mode="fake")(*inputs)
        _store(folder / f"{name}_backward", traced, partial(gradients, exact), inputs)


def _store(path, function, exact, inputs):
    program = torch.export.export(Program(function), tuple(tensor.clone() for tensor in inputs))
    for node in program.graph.nodes:
        for key in ("stack_trace", "from_node"):  # they hold the paths of the machine, and are long
            node.meta.pop(key, None)
    torch.export.save(program, path.with_suffix(".pt2"))
    after = [t.double() if t.is_floating_point() else t.clone() for t in inputs]
    torch.save((inputs, [y.detach() for y in exact(*after)], after), path.with_suffix(".pt"))
