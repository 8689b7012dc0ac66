"""Writes the programs beside it, as commit 420e131 exported them, and their inputs and results.

They come from the Python of that commit, with torch 2.11. The compiled module was a later one with
the same schemas, and computed nothing: the results are those of that commit's reference. Never
write them again with later Python.

    PYTHONPATH=RELEASE:tests python tests/released/420e131/export.py
"""

from functools import partial
from pathlib import Path

import torch
from released.programs import store

PARTS = {"sizes": (4, 2), "l2norm": (2, None), "activation": "silu"}


def training(functions, x, weight, bias, past, taps, filters):
    parts, final = functions.split_conv1d_fn(
        x, weight, bias, initial_states=past, return_final_states=True, **PARTS
    )
    light = functions.lightconv1d(x, taps, bias, padding_l=1)
    return *parts, final, light, functions.dynamicconv1d(x, filters, bias)


def serving(functions, x, weight, pool, slots, parents, states):
    drafts = functions.tree_conv1d(
        x, pool, weight, None, "silu", parents=parents, conv_state_indices=slots, states_out=states
    )
    parts = functions.split_conv1d_update(x, pool, weight, conv_state_indices=slots, **PARTS)
    return drafts, *parts


def main():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 6, 4), torch.randn(6, 3)
    others = torch.randn(6), torch.randn(2, 6, 2), torch.randn(2, 3), torch.randn(2, 2, 3, 4)
    slots, parents = torch.tensor([2, 0]), torch.tensor([[-1, 0, 0, 2], [-1, 0, 1, 1]])
    buffers = torch.randn(3, 6, 2), slots, parents, torch.zeros(2, 4, 6, 2)
    save = partial(store, Path(__file__).parent)
    save("training", training, x, weight, *others, with_backward=True)
    save("serving", serving, x, weight, *buffers)


if __name__ == "__main__":
    main()
