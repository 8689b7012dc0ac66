"""The split functions under opcheck, torch.compile, torch.export, meta tensors and torch.func."""

import io

import pytest
import torch
from support import kernels_run, randn
from torch.autograd import forward_ad
from torch.testing import assert_close

from causal_conv import split_conv1d_fn, split_conv1d_update

pytestmark = pytest.mark.not_emulated
SPLIT = {"sizes": (4, 2, 6), "l2norm": (2, None, 3), "activation": "silu"}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would outlive a change to how our ops are traced.
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def leaves(device, batch=2, seqlen=5, dtype=torch.float32):
    shapes = [(batch, seqlen, 12), (12, 4), (12,), (batch, 12, 3)]
    return [randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]


def op_samples(device):
    tracked = leaves(device)
    tracked[0] = tracked[0].detach().mT.requires_grad_()
    x, weight, bias, past = (tensor.detach() for tensor in tracked)
    ids, slots = (torch.tensor(v, device=device) for v in ([[0, 0, 1, 1, -1]] * 2, [2, 0]))
    parts = (1, [4, 2, 6], [2, 0, 3], 1e-6)
    inputs = (x, weight, bias, past, ids, None, 1, *parts)
    dq, dv, dfinal, pool = (
        randn(*shape, device=device) for shape in [(2, 4, 5), (2, 6, 5), (2, 12, 3), (3, 12, 4)]
    )
    update = (x, pool, weight, bias, *parts, None, slots, None, None, None, None, 1)
    return {
        "split_forward": (*tracked, *inputs[4:], 3, None),
        "split_forward_into": (*inputs, pool[:2].clone()),
        "split_backward": (dq, None, dv, None, dfinal, *inputs),
        "split_decode": (x[..., 0], pool, weight, None, *parts),
        "split_update": update,
        "split_update_view": (*update, [3, 12, 3], [48, 4, 1], 1),
    }


def test_every_split_op_has_samples():
    names = torch._C._dispatch_get_all_op_names()
    defined = {name.partition("::")[2] for name in names if name.startswith("causal_conv::split_")}
    assert defined == set(op_samples("cpu"))


@pytest.mark.parametrize("name", op_samples("cpu"))
def test_opcheck(device, name):
    torch.library.opcheck(getattr(torch.ops.causal_conv, name).default, op_samples(device)[name])


def block(x, weight, bias, past):
    """Its sizes come from a shape, so they are symbolic where shapes are."""
    third = x.shape[2] // 3
    parts, final = split_conv1d_fn(
        x.mT, weight, bias, sizes=[third, 2 * third], l2norm=(third // 2, None),
        activation="silu", initial_states=past, return_final_states=True,
    )  # fmt: skip
    return *parts, final


def results_and_gradients(f, inputs):
    results = f(*inputs)
    return *results, *torch.autograd.grad(results, inputs, [r.detach().cos() for r in results])


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_length(device):
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for batch, seqlen in [(2, 17), (5, 3), (3, 131)]:
        inputs = leaves(device, batch, seqlen)
        with kernels_run() as kernels:
            got = results_and_gradients(compiled, inputs)
        assert_close(got, results_and_gradients(block, inputs), rtol=0, atol=0)
        assert kernels


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_function_itself_compiles(device, dynamic):
    """Here sizes and eps are inputs of the graph, and one part gets no gradient."""
    compiled = torch.compile(split_conv1d_fn, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    x, weight, _, _ = leaves(device)

    def run(function, **split):
        states = torch.zeros(2, 12, 4, device=device)
        q, _, v = function(x.mT, weight, **split, final_states_out=states)
        return q, v, states, torch.autograd.grad(q.sin().sum() + v.sin().sum(), (x, weight))

    for split in (SPLIT | {"eps": 0.5}, SPLIT | {"sizes": torch.Size([2, 4, 6]), "eps": 0.25}):
        (*got, gradients), (*expected, eager) = (
            run(f, **split) for f in (compiled, split_conv1d_fn)
        )
        assert_close(got, expected, rtol=0, atol=0)
        # A compiled backward gives the final states a gradient of zeros, so a GPU adds up the last
        # tokens' terms in another kernel, and in another order.
        assert_close(gradients, eager, rtol=0, atol=1e-6)


def test_bad_sizes_are_named_while_tracing():
    compiled = torch.compile(split_conv1d_fn, fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="sizes must be 1 to 4 positive channel counts"):
        compiled(torch.randn(2, 8, 5), torch.randn(8, 4), sizes=(4, 5))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_update_advances_its_own_layer(device, dynamic):
    def step(x, pool, weight, slots):
        split = SPLIT | {"sizes": (4, 2, x.shape[1] - 6)}
        return split_conv1d_update(x, pool[1], weight, **split, conv_state_indices=slots)

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    pools, weight = randn(3, 2, 9, 12, 3, device=device), randn(12, 4, device=device)
    eager_pools, slots = pools.clone(), torch.tensor([7, -1, 2, 0], device=device)
    for _ in range(2):
        x = randn(4, 12, device=device)
        got = compiled(x, pools[2], weight, slots)
        assert type(got) is tuple
        assert_close(got, step(x, eager_pools[2], weight, slots), rtol=0, atol=0)
        assert torch.equal(pools, eager_pools)


class Front(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(12, 4))
        self.pool = torch.nn.Buffer(torch.randn(2, 2, 12, 3))

    def forward(self, x):
        if x.dim() == 2:
            return split_conv1d_update(x, self.pool[1], self.weight, **SPLIT)
        return split_conv1d_fn(x, self.weight, **SPLIT)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(device, strict):
    front, file, shapes = Front().to(device), io.BytesIO(), {"x": {2: torch.export.Dim("seqlen")}}
    example = (randn(2, 12, 9, device=device),)
    program = torch.export.export(front, example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    loaded, x = torch.export.load(file).module(), randn(2, 12, 21, device=device)
    for module in (front, loaded):
        torch.cat(module(x), 1).sin().sum().backward()
    assert_close((loaded(x), loaded.weight.grad), (front(x), front.weight.grad), rtol=0, atol=0)


def test_export_with_sizes_from_a_dynamic_shape(device):
    class Block(torch.nn.Module):
        def forward(self, *inputs):
            return block(*inputs)

    inputs, auto = tuple(leaves(device)), torch.export.Dim.AUTO
    shapes = [[auto] * tensor.dim() for tensor in inputs]
    exported = torch.export.export(Block(), inputs, dynamic_shapes=(tuple(shapes),)).module()
    assert_close(exported(*inputs), block(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("decomposed", [False, True])
def test_export_of_a_decode_step(device, decomposed):
    model, eager, x = Front().to(device), Front().to(device), randn(2, 12, device=device)
    eager.load_state_dict(model.state_dict())
    program = torch.export.export(model, (x,))
    exported = (program.run_decompositions() if decomposed else program).module()
    for _ in range(2):
        assert_close((exported(x), exported.pool), (eager(x), eager.pool), rtol=0, atol=0)


@pytest.mark.parametrize("seqlen", [0, 1, 9])
def test_meta_tensors_give_the_layouts_of_real_ones(seqlen):
    def layouts(device):
        inputs = x, weight, _, past = leaves(device, 2, seqlen)
        steps = [x.mT, x.sum(1)]
        parts = [split_conv1d_update(step, past.detach(), weight, **SPLIT)[0] for step in steps]
        results = (*results_and_gradients(block, inputs), *parts)
        assert all(result.device.type == device for result in results)
        strides = [[s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in results]
        return [(t.shape, t.dtype) for t in results], strides

    assert layouts("meta") == layouts("cpu")


def test_derivatives_of_first_and_second_order(device):
    inputs = leaves(device, 1, 3, torch.float64)
    assert torch.autograd.gradcheck(block, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(block, inputs, fast_mode=True)


def test_gradients_of_each_sample(device):
    def loss(weight, sample):
        return torch.cat(split_conv1d_fn(sample.mT[None], weight, **SPLIT), 1).sin().sum()

    x, weight, _, _ = leaves(device, dtype=torch.float64)
    expected = [torch.autograd.grad(loss(weight, sample), weight)[0] for sample in x]
    assert_close(torch.vmap(torch.func.grad(loss), (None, 0))(weight, x), torch.stack(expected))


def test_an_update_refuses_a_tangent(device):
    x, weight, _, past = (tensor.detach() for tensor in leaves(device))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no derivative"):
        split_conv1d_update(forward_ad.make_dual(x, x).mT, past, weight, **SPLIT)
