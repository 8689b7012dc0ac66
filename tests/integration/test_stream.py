"""`Stream`, against one long call of the unpatched module in fp64."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, codecs, kernels_run
from support.codecs import assert_near, decoder_of, encoder_of, needs_pocket_tts
from torch import nn

import causal_conv
from causal_conv import Prologue, Stream
from causal_conv.nn import CausalConv1d, DenseConv1d, TransposedConv1d

pytestmark = pytest.mark.usefixtures("without_tf32")
not_emulated = pytest.mark.not_emulated


class Gated(nn.Module):
    """A user's own code: branches, a layer that runs twice, and time on another axis."""

    def __init__(self):
        super().__init__()
        self.last = DenseConv1d(4, 4, 2, start="replicate")
        self.first = DenseConv1d(3, 8, 3, dilation=2)
        self.norm, self.mix = nn.LayerNorm(4), nn.ModuleList([CausalConv1d(4, 3, True, "silu")])

    def forward(self, x):
        y = self.norm(F.glu(self.first(x), 1).mT).mT
        y = self.mix[0](self.mix[0](y)) + y
        return self.last(y, prologue=Prologue("rms", activation="elu"), residual=y).sigmoid()


def own_stack():
    return nn.Sequential(
        DenseConv1d(2, 8, 4, 2, start="replicate"),
        nn.ELU(),
        DenseConv1d(8, 8, 1, 2),
        nn.SiLU(),
        nn.Conv1d(8, 8, 1),
        TransposedConv1d(8, 4, 7, 3, groups=2),
        nn.ELU(0.5),
        TransposedConv1d(4, 4, 1, 2),
        nn.Sigmoid(),
    )


def unpadded_stack():
    return nn.Sequential(
        nn.Conv1d(2, 4, 2, 2, padding="valid"),
        DenseConv1d(4, 4, 3),
        nn.Conv1d(4, 4, 2, 2, padding_mode="reflect"),
    )


def whole_vocoder():
    vocoder = codecs.vocoder()
    return nn.Sequential(*vocoder.upsample[0], *vocoder.decoder)


def part_of(model, name):
    return next(module for path, module in model.named_modules() if path.endswith(name))


def patched(module):
    assert causal_conv.patch(module)
    return module


def weight_normed(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        nn.utils.weight_norm(module[0])
    nn.utils.parametrizations.weight_norm(module[5])
    return module


# name: (module, hop, lead-in)
STACKS = {
    "mimi-decoder": (lambda: decoder_of(codecs.mimi()), 1, 0),
    "mimi-encoder": (lambda: encoder_of(codecs.mimi(pad_mode="replicate")), 6, 0),
    "mimi-patched": (lambda: patched(encoder_of(codecs.mimi(use_conv_shortcut=True))), 6, 0),
    "mimi-upsample": (lambda: part_of(codecs.mimi(), "upsample"), 1, 0),
    "mimi-downsample": (lambda: part_of(codecs.mimi(), "downsample"), 2, 0),
    "pocket": (lambda: decoder_of(codecs.pocket_tts()), 1, 0),
    "qwen": (lambda: decoder_of(codecs.vocoder()), 1, 8),
    "qwen-upsampling": (lambda: patched(whole_vocoder()), 1, 8),
    "own": (own_stack, 4, 0),
    "own-code": (Gated, 1, 0),
    "unpadded": (unpadded_stack, 4, 0),
}
NAMES = [pytest.param(n, marks=needs_pocket_tts if n == "pocket" else ()) for n in STACKS]


@torch.no_grad()
def long_call(stream, x):
    original = copy.deepcopy(stream.module).cpu().double()
    causal_conv.unpatch(original)
    return F.pad(original(x.cpu().double()), (stream.lead_in, 0))


def signal(stream, rows, hops):
    return torch.randn(rows, stream.channels, hops * stream.hop).to(next(stream.parameters()))


def states_of(stream):
    return {name: value.clone() for name, value in stream.named_buffers() if "module" not in name}


@not_emulated
@pytest.mark.parametrize("name", NAMES)
def test_slots_join_leave_and_reset_while_others_run(name, device):
    build, hop, lead_in = STACKS[name]
    stream = Stream(build().to(device), slots=4)
    assert (stream.hop, stream.lead_in) == (hop, lead_in)
    # (hops, slots), where None is the default and a tuple is a reset
    calls = [(1, [2]), (1, [0, -1, 2]), (2, None), (0, [1]), (3, [3, 2, 1]), (0, (2, -1))]
    calls += [(1, [-1, -1]), (1, [2, 0]), (4, [1, 2, -1, 3]), (1, None)]
    sequences, running = [], {}
    for i, (hops, slots) in enumerate(calls):
        if isinstance(slots, tuple):
            stream.reset(slots)
            del running[slots[0]]
            continue
        rows = [0, 1] if slots is None else slots
        x = signal(stream, len(rows), hops)
        x[torch.tensor(rows, device=device) < 0] = torch.nan
        y = stream(x, torch.tensor(slots, device=device).int() if slots and i % 2 else slots)
        assert y.is_contiguous()
        for row, slot in enumerate(rows):
            if slot < 0:
                assert not y[row].any()
                continue
            if slot not in running:
                sequences.append(running.setdefault(slot, []))
            running[slot].append((x[row, None], y[row, None]))
    assert len(sequences) == 5
    for chunks in sequences:
        x, y = (torch.cat(parts, 2) for parts in zip(*chunks, strict=True))
        assert_near(y, long_call(stream, x))
        assert not y[..., :lead_in].any()


@not_emulated
@torch.no_grad()
def test_the_module_is_unchanged_and_its_weights_are_read_at_each_call():
    module = weight_normed(own_stack())
    x = torch.randn(1, 2, 8)
    before, random_state = module(x), torch.get_rng_state()
    stream = Stream(module)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_near(stream(x), before)
    assert torch.equal(module(x), before)
    for weight in module.parameters():
        weight.mul_(2)
    stream.reset()
    assert_near(stream(x), module(x))


@not_emulated
def test_states_are_saved_copied_and_moved():
    vocoder = codecs.vocoder().decoder  # a ModuleList
    stream = Stream(vocoder, slots=2)
    fresh, x = states_of(stream), signal(stream, 2, 1)
    stream(x)
    loaded, file = Stream(vocoder, slots=2), io.BytesIO()
    loaded.load_state_dict(stream.state_dict())
    torch.save(stream, file)
    file.seek(0)
    twins = [loaded, torch.load(file, weights_only=False), copy.deepcopy(stream).double()]
    expected = stream(x)
    for twin in twins:
        assert_near(twin(x.to(next(twin.parameters()))), expected)
    stream.reset(0)
    stream.reset(torch.tensor([1]))
    torch.testing.assert_close(states_of(stream), fresh, rtol=0, atol=0)


@not_emulated
def test_autocast(device):
    module = decoder_of(codecs.mimi()).to(device)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        stream = Stream(module)
        x = signal(stream, 1, 4)
        y = torch.cat([stream(chunk) for chunk in x.split(2, 2)], 2)
    assert y.dtype is stream.states.dtype is torch.bfloat16
    assert_near(y, long_call(stream, x), 0.05)
    stream.reset()


@not_emulated
@pytest.mark.parametrize(
    ("shape", "slots", "message"),
    [
        ((1, 2, 6), None, "multiple of 4 tokens"),
        ((1, 3, 4), None, r"shape \(batch, 2, time\)"),
        ((3, 2, 4), None, "each of the 2 slots"),
        ((1, 2, 4), [2], "under 2"),
        ((2, 2, 4), [1, 1], "twice"),
        ((2, 2, 4), [1], r"slots must have shape \(2,\)"),
        ((1, 2, 4), [0.5], "int32 or int64"),
    ],
)
def test_a_bad_call_leaves_the_states_alone(shape, slots, message, device):
    stream = Stream(own_stack().to(device), slots=2)
    stream(signal(stream, 2, 1))
    before = states_of(stream)
    with pytest.raises(RuntimeError, match=message):
        stream(torch.randn(shape, device=device), slots)
    torch.testing.assert_close(states_of(stream), before, rtol=0, atol=0)


@not_emulated
@pytest.mark.parametrize("slots", [{0, 1}, "0", [[0], 1]], ids=str)
def test_slots_of_another_type_are_named(slots):
    with pytest.raises(TypeError, match="slots must be a list of integers or a tensor"):
        Stream(DenseConv1d(4, 4, 3), slots=2).reset(slots)


class Own(nn.Module):
    """Its branch starts out as zero, so the real weights would not show what that does."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * self.function(x)


def around(layer):
    return nn.Sequential(DenseConv1d(4, 4, 3), layer, DenseConv1d(4, 4, 3))


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = DenseConv1d(4, 4, 3), function

    def forward(self, x):
        return self.function(self.conv(x))


def hooked():
    module = around(nn.ELU())
    module[1].register_forward_hook(lambda *_: None)
    return module


@not_emulated
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: codecs.encodec().decoder, r"'layers.1.lstm' \(LSTM\) remembers"),
        (lambda: codecs.vocoder(), r"'pre_transformer.layers.0.self_attn' .* remembers"),
        (lambda: codecs.dac().decoder, r"'conv1' \(Conv1d\) looks ahead"),
        (lambda: decoder_of(codecs.mimi(use_causal_conv=False)), "'layers.0' .* looks ahead"),
        (lambda: decoder_of(codecs.mimi(pad_mode="reflect")), "'layers.0' .* looks ahead"),
        (lambda: decoder_of(codecs.mimi(trim_right_ratio=0.5)), "'layers.2.conv' .* looks ahead"),
        (partial(around, nn.Conv1d(4, 4, 3, 1, "same", 999)), r"'1' \(Conv1d\) looks ahead"),
        (partial(around, Own(lambda x: F.pad(x, (50, 0))[..., :-50])), r"'1' \(Own\) gives other"),
        (partial(around, nn.GroupNorm(1, 4)), r"'1' \(GroupNorm\) gives other"),
        (partial(around, nn.Dropout()), r"'1' \(Dropout\) .* training mode"),
        (partial(around, Own(lambda x: x.cumsum(2))), r"'1' \(Own\) gives other"),
        (partial(around, Own(lambda x: x.mean(0))), r"'1' \(Own\) gives other"),
        (hooked, r"'1' \(ELU\) has a hook"),
        (partial(Returning, lambda y: y.mT), r"must return .* \(batch, channels, time\)"),
        (partial(Returning, lambda y: y[:, 0]), "must return one tensor"),
        (partial(Returning, lambda y: (y, y)), "must return one tensor"),
        (nn.ELU, "no convolution"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(build, message):
    with pytest.raises(RuntimeError, match=message):
        Stream(build())


@not_emulated
def test_our_modules_are_torchs_with_causal_padding():
    x = torch.randn(2, 4, 6)
    ours, theirs = DenseConv1d(4, 6, 4, 2, dilation=2, groups=2), nn.Conv1d(4, 6, 4, 2, 0, 2, 2)
    theirs.load_state_dict(ours.state_dict())
    assert_near(ours(x), theirs(F.pad(x, (5, 0))))
    ours, theirs = TransposedConv1d(4, 6, 5, 2, groups=2), nn.ConvTranspose1d(4, 6, 5, 2, groups=2)
    theirs.load_state_dict(ours.state_dict())
    y, states = ours(x, return_final_states=True)
    assert_near(y, theirs(x)[..., :12])
    assert torch.equal(states, x[..., -2:])


# ---- On the GPU's kernels ----


@torch.no_grad()
def test_a_step_is_one_op_a_layer_and_has_the_bits_of_a_long_call(gpu_kernels, monkeypatch):
    layers = DenseConv1d(16, 16, 3, start="replicate"), nn.ELU(), TransposedConv1d(16, 16, 4, 2)
    module = nn.Sequential(*layers).to(gpu_kernels, torch.bfloat16)
    stream = Stream(module, slots=3)
    x = signal(stream, 2, 4)
    expected = module[2](module[0](x), prologue=Prologue(activation="elu"))
    pools, run_layer = [], causal_conv._dense.ops.run_layer
    monkeypatch.setattr(
        causal_conv._dense.ops, "run_layer", lambda a, p: pools.append(p) or run_layer(a, p)
    )
    with kernels_run() as kernels:
        y = torch.cat([stream(chunk, [2, 0]) for chunk in x.split([1, 3], 2)], 2)
    assert kernels
    assert len(pools) == 4
    assert_same_bits(y, expected.contiguous())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["mimi-decoder", "mimi-encoder", "qwen-upsampling", "own-code"])
def test_a_captured_step_follows_its_slots_and_nothing_waits(name, dtype, gpu):
    stream = Stream(STACKS[name][0]().to(gpu, dtype), slots=4)
    eager = copy.deepcopy(stream)
    x, slots = signal(stream, 3, 1), torch.full((3,), -1, device=gpu)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stream(x, slots)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        y = stream(x, slots)
    for step, rows in enumerate([[0, -1, 2], [2, 3, 0], [1, 0, -1], [0, 2, 3], [3, 1, 2]]):
        x.normal_()
        slots.copy_(torch.tensor(rows))
        with codecs.forbid_waiting():
            if step == 3:
                stream.reset(slots[:1])
                eager.reset(rows[:1])
            graph.replay()
            expected = eager(x, rows)
        assert_near(y, expected, 1e-5 if dtype is torch.float32 else 1e-2)
    torch.testing.assert_close(states_of(stream), states_of(eager), rtol=1e-2, atol=1e-2)


def test_a_slot_beyond_the_pool_gives_nan_and_harms_no_other(gpu):
    stream = Stream(STACKS["mimi-encoder"][0]().to(gpu), slots=2)
    x = signal(stream, 2, 2)
    y = stream(x, torch.tensor([2, 0], device=gpu))
    assert y[0].isnan().all()
    assert_near(y[1:], long_call(stream, x[1:]))
    assert not any(state[1].any() for state in states_of(stream).values())
