"""opcheck, torch.compile, torch.export and meta tensors, against the same calls in eager mode."""

import io

import pytest
import torch
from support import assert_gaps_untouched, kernels_run, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import causal_conv
from causal_conv import causal_conv1d_fn, causal_conv1d_update, gated_conv1d_fn, gated_conv1d_update

pytestmark = pytest.mark.not_emulated


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would outlive a change to how our ops are traced.
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def op_samples(device, gated):
    """The arguments of each causal op, with all that is optional present, or else gated."""

    def floats(*shape, layout=None, grad=False):
        return randn(*shape, device=device, layout=layout).requires_grad_(grad)

    def optional(tensor):
        return None if gated else tensor

    def inputs(grad=False):
        x = floats(2, 24 if gated else 8, 5, layout="channel_last", grad=grad)
        bias, past = floats(8, grad=grad), floats(2, 8, 3, grad=grad)
        return x, floats(8, 1, 4, grad=grad), optional(bias), optional(past)

    ids, slots = (torch.tensor(v, device=device) for v in ([[0, 0, 1, 1, -1]] * 2, [2, 0]))
    options = (optional(ids), None, 1, int(not gated), gated)
    x, weight, bias, _ = inputs()
    backward = (floats(2, 8, 5), optional(floats(2, 8, 3)), *inputs(), *options)
    step = (x, floats(3, 8, 4), weight, bias, int(not gated))
    update = (*step, None, optional(slots), gated, None, None, None, None, 1, None)
    residual, out = optional(floats(2, 8, 5, grad=True)), floats(2, 8, 5)
    return {
        "causal_forward": (*inputs(grad=True), residual, *options, 0 if gated else 3, None),
        "causal_forward_into": (*inputs(), None, *options, out, optional(floats(2, 8, 4))),
        "causal_backward": backward,
        "causal_backward_into": (*backward, torch.zeros_like(x)),
        "causal_decode": (*step, gated),
        "causal_update": update,
        "causal_update_into": (*update, out),
        "causal_update_view": (*update, [3, 8, 3], [32, 4, 1], 1),
    }


def test_every_causal_op_has_samples():
    defined = {
        name.partition("::")[2]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("causal_conv::causal_")
    }
    assert defined == set(op_samples("cpu", False))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", op_samples("cpu", False))
def test_opcheck(device, name, gated):
    op = getattr(torch.ops.causal_conv, name).default
    torch.library.opcheck(op, op_samples(device, gated)[name])


def block(x, weight, bias, past, seq_idx):
    """Returns ops' results alone, so that Inductor has no C++ of its own to build."""
    y, final = causal_conv1d_fn(x.mT, weight, bias, seq_idx, past, True, activation="silu")
    return gated_conv1d_fn(y, weight[:4].detach()), final


def block_inputs(device, batch, seqlen):
    shapes = [(batch, seqlen, 12), (12, 4), (12,), (batch, 12, 3)]
    ids = (torch.rand(batch, seqlen, device=device) < 0.2).cumsum(1)
    return *(randn(*shape, device=device).requires_grad_() for shape in shapes), ids


def results_and_gradients(f, inputs):
    results = f(*inputs)
    gradients = torch.autograd.grad(results, inputs[:4], [r.detach().cos() for r in results])
    return [tensor.detach().clone() for tensor in (*results, *gradients)]


def test_one_graph_serves_every_length(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for batch, seqlen in [(2, 17), (2, 2), (5, 3), (2, 64), (3, 131)]:
        inputs = block_inputs(device, batch, seqlen)
        with kernels_run() as eager_kernels:
            expected = results_and_gradients(block, inputs)
        with kernels_run() as kernels:
            assert_close(results_and_gradients(compiled, inputs), expected, rtol=0, atol=0)
        assert set(kernels) - {"copy_gradient"} == set(eager_kernels) - {"copy_gradient"}
    assert counter.frame_count == 1


def test_training_in_cuda_graphs(gpu):
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = block_inputs(gpu, 2, 40)
        with kernels_run() as launches:
            got = results_and_gradients(compiled, inputs)
        assert_close(got, results_and_gradients(block, inputs), rtol=0, atol=0)
    assert launches == []  # the last step was a replay


def test_destinations(device):
    def f(x, weight, out, pool):
        return causal_conv1d_fn(x, weight, None, None, pool[0], True, pool[1], out=out)

    x, weight, pool = (randn(*shape, device=device) for shape in [(2, 8, 5), (8, 4), (2, 2, 8, 3)])
    out, eager_pool = randn(2, 8, 5, device=device, layout="projection_slice"), pool.clone()
    got = torch.compile(f, fullgraph=True, backend="aot_eager")(x, weight, out, pool)
    assert got[0] is out
    assert_close((got, pool), (f(x, weight, torch.empty_like(x), eager_pool), eager_pool))
    assert_gaps_untouched(out)


# name: (how a state comes from the pool outside the compiled code, and then inside it)
VIEWS = {
    "layer_outside": (lambda pool, layer: pool[layer], lambda pool, layer: pool),
    "layer_inside": (lambda pool, layer: pool, lambda pool, layer: pool[layer]),
    "transposed_inside": (lambda pool, layer: pool[layer], lambda pool, layer: pool.mT),
    "sliced_inside": (lambda pool, layer: pool[layer], lambda pool, layer: pool[1:]),
}


def largest_allocation(run, device):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    usage = "self_cpu_memory_usage" if device == "cpu" else "self_device_memory_usage"
    return max(getattr(event, usage) for event in profiler.events())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_an_update_advances_its_own_layer_in_place(device, view, dynamic):
    outside, inside = VIEWS[view]

    def step(x, pool, layer, weight, slots):
        return causal_conv1d_update(x, inside(pool, layer), weight, conv_state_indices=slots)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=counter)
    pool, weight = randn(5, 100, 8, 8, device=device), randn(8, 4, device=device)
    eager_pool, slots = pool.clone(), torch.tensor([7, -1, 2], device=device)
    for layer, seqlen in [(2, 6), (3, 2), (4, 9)] if dynamic else [(2, 6)]:
        x = randn(3, 8, seqlen, device=device)
        y = compiled(x, outside(pool, layer), layer, weight, slots)
        assert torch.equal(y, step(x, outside(eager_pool, layer), layer, weight, slots))
        assert torch.equal(pool, eager_pool)
    assert counter.frame_count == 1
    largest = largest_allocation(
        lambda: compiled(x, outside(pool, layer), layer, weight, slots), device
    )
    assert y.nbytes <= largest < pool[0].nbytes // 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_decoding_with_reduced_overhead(device, mode):
    def step(bcx, pool, weight):
        hidden = gated_conv1d_update(bcx, pool[1], weight)
        return causal_conv1d_update(hidden, pool[2], weight, activation="silu")

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    pool, weight = randn(3, 2, 8, 4, device=device), randn(8, 4, device=device)
    eager_pool = pool.clone()
    torch._dynamo.mark_static_address(pool)
    with mode():
        for _ in range(5):
            bcx = randn(2, 24, device=device)
            with kernels_run() as launches:
                y = compiled(bcx, pool, weight)
            assert torch.equal(y, step(bcx, eager_pool, weight))
            assert torch.equal(pool, eager_pool)
    assert len(launches) == (2 if device == "cpu" else 0)  # on a GPU the last step was a replay


def test_bad_arguments_are_named_while_tracing():
    compiled = torch.compile(causal_conv1d_fn, fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=r"bias must have shape \(8,\)"):
        compiled(torch.randn(2, 8, 5), torch.randn(8, 4), torch.randn(7))


def test_export_with_a_dynamic_length(device):
    conv, file = causal_conv.nn.CausalConv1d(8, 4, activation="silu", device=device), io.BytesIO()
    shapes = {"x": {2: torch.export.Dim("seqlen")}}
    torch.export.save(
        torch.export.export(conv, (randn(2, 8, 9, device=device),), dynamic_shapes=shapes), file
    )
    loaded, x = torch.export.load(file).module(), randn(2, 8, 21, device=device)
    for module in (conv, loaded):
        module(x).square().sum().backward()
    assert torch.equal(loaded(x), conv(x))
    assert torch.equal(loaded.weight.grad, conv.weight.grad)


@pytest.mark.parametrize("decomposed", [False, True])
def test_export_of_a_decode_step(device, decomposed):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = causal_conv.nn.CausalConv1d(8, 4)
            self.pool = torch.nn.Buffer(torch.randn(2, 3, 8, 3))

        def forward(self, x):
            return self.conv.step(x, self.pool[1])

    model, eager, x = Decoder().to(device), Decoder().to(device), randn(3, 8, device=device)
    eager.load_state_dict(model.state_dict())
    program = torch.export.export(model, (x,))
    exported = (program.run_decompositions() if decomposed else program).module()
    for _ in range(2):
        assert torch.equal(exported(x), eager(x))
        assert torch.equal(exported.pool, eager.pool)


def test_meta_tensors_give_the_layouts_of_real_ones():
    def layouts(device):
        inputs = [
            t.detach().to(device).requires_grad_(t.requires_grad) for t in block_inputs("cpu", 2, 9)
        ]
        results = block(*inputs)
        gradients = torch.autograd.grad(results, inputs[:4], [r.detach() for r in results])
        step = causal_conv1d_update(inputs[0].mT, inputs[3].detach(), inputs[1])
        assert step.device.type == device
        return [(t.shape, t.stride(), t.dtype) for t in (*results, *gradients, step)]

    assert layouts("meta") == layouts("cpu")


def test_an_aotinductor_package_calls_our_ops(gpu, tmp_path):
    layers = causal_conv.nn.CausalConv1d(8, 4, activation="silu"), causal_conv.nn.Conv1d(8, 8, 3)
    model, x = torch.nn.Sequential(*layers).to(gpu), randn(2, 8, 9, device=gpu)
    program, path = torch.export.export(model, (x,)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    with kernels_run() as packaged:
        y = torch._inductor.aoti_load_package(path)(x)
    with kernels_run() as eager:
        assert torch.equal(y, model(x))
    assert packaged == eager != []
