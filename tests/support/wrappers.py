"""Checks a call with each public function run through a wrapper, which gets named arguments."""

import inspect

import torch

import causal_conv
from support.engine_rules import BUFFERS

WRITTEN = {*BUFFERS, "states_out", "final_states_out", "out"}


class Wrapped:
    def __init__(self, module, wrapper):
        self.module, self.wrapper = module, wrapper

    def __getattr__(self, name):
        function = getattr(self.module, name)

        def call(*arguments, **keywords):
            names = inspect.signature(function).parameters
            return self.wrapper(function, dict(zip(names, arguments, strict=False)) | keywords)

        return call


def check_through(wrapper, call, device):
    """`wrapper(function, arguments)` must return what `function(**arguments)` would."""
    return call.check(device, Wrapped(getattr(call, "module", causal_conv), wrapper))


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def indices_of(arguments):
    return {name: t for name, t in tensors_of(arguments).items() if not t.is_floating_point()}
