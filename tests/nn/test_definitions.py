"""Each layer computes what its documentation says, by definitions that share none of its code."""

from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import elu, logsigmoid, pad, silu, softplus

from safeops._compat import is_exporting
from safeops._varlen import positions_in
from safeops.nn import Attention, GatedDeltaNet, LinearAttention, Mamba2, Scalar, flex, spans
from tests.helpers import DEVICE, assert_near, assert_same_blocks, randn, tiny_model


def visible_pairs(length, offsets, window):
    t = torch.arange(length, device=DEVICE)
    sequence = sum(t >= offset for offset in offsets)
    behind = t[:, None] - t
    return (behind >= 0) & (behind < (window or length)) & (sequence[:, None] == sequence)


def masked_attention(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(~visible, -torch.inf).softmax(3) @ v


@pytest.mark.quick_cases("offsets0-*")
@pytest.mark.parametrize("window", [None, 1, 2, 128, 300])
@pytest.mark.parametrize("offsets", [[0, 700], [0, 1, 1, 130, 256, 690]])
def test_both_paths_of_packed_and_windowed_attention(window, offsets, monkeypatch):
    inputs = [randn(1, heads, 700, 16).requires_grad_() for heads in (2, 1, 1)]
    cu_seqlens, d_out = torch.tensor(offsets, device=DEVICE), randn(1, 2, 700, 16)
    visible = visible_pairs(700, offsets, window)
    expected = masked_attention(*(x.double() for x in inputs), visible)
    expected = expected * (torch.arange(700, device=DEVICE) < offsets[-1])[:, None]

    def with_gradients(out):
        gradients = torch.autograd.grad(out, inputs, d_out.to(out.dtype), retain_graph=True)
        return torch.cat([out, *gradients], 1)

    out = spans.attend(spans.Inputs(*inputs, cu_seqlens, window))
    assert_near(with_gradients(out), with_gradients(expected))
    positions = positions_in(inputs[0][0], cu_seqlens)
    if DEVICE == "cuda":
        out = flex.attend(*inputs, positions, cu_seqlens, window)
        assert_near(with_gradients(out), with_gradients(expected))
        return

    # On a CPU, FlexAttention has no backward, and takes no mask that its own graph computes.
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q, k, v, earliest):
        mask = flex.block_mask(earliest)
        padded = (pad(x, (0, 0, 0, flex.BLOCK)) for x in (q, k, v))
        return torch.compile(flex_attention)(*padded, block_mask=mask, enable_gqa=True)[:, :, :700]

    monkeypatch.setattr(flex, "_attend_eagerly", attend)
    inputs = [x.detach() for x in inputs]
    for x in inputs:
        x[:, :, offsets[-1] :] = torch.nan
    out = flex.attend(*inputs, positions, cu_seqlens, window)
    assert_near(out, expected)


@pytest.mark.parametrize("window", [None, 1, 128, 300])
@pytest.mark.parametrize("offsets", [[0, 896], [0, 1, 1, 130, 256, 890]])
def test_the_block_mask_has_the_blocks_that_torch_finds(window, offsets):
    from torch.nn.attention.flex_attention import create_block_mask

    visible = visible_pairs(896, offsets, window)
    padded = torch.block_diag(visible, torch.eye(flex.BLOCK, dtype=torch.bool, device=DEVICE))
    theirs = create_block_mask(lambda b, h, q, kv: padded[q, kv], None, None, *padded.shape, DEVICE)
    assert_same_blocks(flex.block_mask(visible.int().argmax(1)), theirs)


@torch.no_grad()
def test_flex_attention_traces_to_one_graph_for_all_lengths(monkeypatch):
    """The contract's tests take this path only on a GPU."""
    monkeypatch.setattr(flex, "serves", lambda q: True)
    layer = Attention(32, 2, window=24, device=DEVICE)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for length in (7, 2, 128, 300):
        x, offsets = randn(1, length, 32), torch.tensor([0, 1, length], device=DEVICE)
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            y = compiled(x, cu_seqlens=offsets)
        assert_near(y[:, :1], layer.o_proj(layer.v_proj(x[:, :1])))


@pytest.mark.parametrize("strict", [False, True])
def test_export_is_told_from_compile(strict):
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + int(is_exporting())

    x = torch.zeros(1)
    assert torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1
    assert torch.compile(Probe(), fullgraph=True, backend="eager")(x) == 0


@pytest.mark.thorough
def test_eager_flex_attention_takes_any_number_of_shapes_and_modes(monkeypatch):
    """On a GPU, that includes short lengths with grouped heads."""
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
        monkeypatch.setattr(flex, "_compiled", cache(flex._compiled.__wrapped__))
    shapes = [(4, 200), (4, 300), (3, 200), (4, 100), (3, 33), (1, 200), (1, 100), (2, 1)]
    for mode, (batch, length) in product([torch.no_grad, torch.enable_grad], shapes):
        q, k, v = (randn(batch, heads, length, 16) for heads in (4, 1, 1))
        with mode():
            out = flex.attend(q, k, v, torch.arange(length, device=DEVICE), None, 16)
        assert_near(out, masked_attention(q, k, v, visible_pairs(length, [0], 16)))


@torch.no_grad()
def test_attention_is_qwen3s():
    pytest.importorskip("transformers")
    body, x = tiny_model("qwen3", attn_implementation="eager").model, randn(2, 9, 64)
    stock = body.layers[0].self_attn
    for norm in stock.q_norm, stock.k_norm:
        norm.weight.normal_()
    base = body.config.rope_parameters["rope_theta"]
    layer = Attention(64, 4, num_kv_heads=2, qk_norm=True, rope_base=base, device=DEVICE)
    layer.load_state_dict(stock.state_dict())
    angles = body.rotary_emb(x, torch.arange(9, device=DEVICE)[None])
    mask = torch.full((9, 9), -torch.inf, device=DEVICE).triu(1)[None, None]
    assert_near(layer(x), stock(x, angles, mask)[0])


@torch.no_grad()
def test_gated_delta_net_is_olmo_hybrids(without_fla):
    stock = tiny_model("olmo_hybrid").model.layers[0].linear_attn
    stock.o_norm.weight.normal_()
    options = {"num_value_heads": 4, "key_dim": 16, "value_dim": 8, "norm_eps": 1e-5}
    layer = GatedDeltaNet(64, 2, negative_eigenvalues=True, device=DEVICE, **options)
    weights = stock.state_dict()
    convolutions = weights.pop("conv1d.weight")[:, 0].split(32)
    names = {
        "A_log": "decay.log_rate",
        "dt_bias": "decay.bias",
        "a_proj.weight": "decay.proj.weight",
        "b_proj.weight": "beta_proj.weight",
        "g_proj.weight": "gate_proj.weight",
        "o_norm.weight": "norm.weight",
    }
    layer.load_state_dict(
        {names.get(name, name): weight for name, weight in weights.items()}
        | {f"{name}_conv.weight": weight for name, weight in zip("qkv", convolutions, strict=True)}
    )
    x = randn(2, 70, 64)
    assert_near(layer(x), stock(x))


@torch.no_grad()
def test_mamba2_is_bambas():
    """With the weights as the manual maps them."""
    pytest.importorskip("transformers")
    sizes = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 6, "mamba_n_groups": 1}
    stock = tiny_model("bamba", **sizes, mamba_chunk_size=16).model.layers[0].mamba
    theirs = with_random_weights(stock).float().state_dict()
    renamed = {"decay.log_rate": "A_log", "decay.bias": "dt_bias", "skip.weight": "D"}
    renamed |= {"norm.weight": "norm.weight", "o_proj.weight": "out_proj.weight"}
    weights = {name: theirs[source] for name, source in renamed.items()}
    names = "gate_proj", "v_proj", "k_proj", "q_proj", "decay.proj"
    parts = theirs["in_proj.weight"].split([128, 128, 6, 6, 8])
    weights |= {f"{name}.weight": part for name, part in zip(names, parts, strict=True)}
    for kind in "weight", "bias":
        parts = theirs[f"conv1d.{kind}"].squeeze().split([128, 6, 6])
        weights |= {f"{name}_conv.{kind}": part for name, part in zip("vkq", parts, strict=True)}
    layer, x = Mamba2(64, 8, state_dim=6, device=DEVICE), randn(2, 40, 64)
    layer.load_state_dict(weights)
    assert_near(layer(x), stock(x))


@torch.no_grad()
def test_linear_attention_is_a_weighted_mean():
    layer, x = LinearAttention(8, 2, decay="fixed", norm_eps=0, device=DEVICE), randn(1, 40, 8)
    q, k, v = (
        p(x).view(40, 2, 4).transpose(0, 1) for p in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    t = torch.arange(40, device=DEVICE)
    kept = 1 - 1 / torch.tensor([32, 4096], device=DEVICE)[:, None, None]
    scores = ((elu(q) + 1) @ (elu(k) + 1).mT * kept ** (t[:, None] - t)).tril()
    means = scores @ v / scores.sum(2, keepdim=True)
    assert_near(layer(x), layer.o_proj(means.transpose(0, 1).reshape(1, 40, 8)))


def with_random_weights(layer):
    for x in layer.parameters():
        if x.ndim == 1:
            torch.nn.init.normal_(x)
    return layer.to(DEVICE, torch.float64)


def convolved_heads(layer, x, name, size):
    """For one sequence, `[time, heads, size]` with a head for each of the layer's value heads."""
    conv, y = getattr(layer, f"{name}_conv"), getattr(layer, f"{name}_proj")(x)
    y = (pad(y, (0, 0, 3, 0)).unfold(0, 4, 1) * conv.weight).sum(2) + getattr(conv, "bias", 0)
    y = silu(y).view(len(x), -1, size)
    return y.repeat_interleave(len(layer.decay.log_rate) // y.shape[1], 1)


def rms_norm(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def gla_by_the_paper(layer, x):
    q, k, v = (p(x).view(len(x), 2, -1) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    gate = x @ layer.decay.proj.down.weight.T @ layer.decay.proj.up.weight.T + layer.decay.bias
    alpha, state, outs = (logsigmoid(gate) / 16).exp().view(q.shape), 0, []
    for t in range(len(x)):
        state = alpha[t, :, :, None] * state + k[t, :, :, None] * v[t, :, None]
        outs.append((q[t, :, :, None] * state).sum(1) / 6**0.5)
    return rms_norm(torch.stack(outs), 1e-6) * layer.norm.weight


def kda_by_the_paper(layer, x):
    q, k, v = (convolved_heads(layer, x, *part) for part in (("q", 6), ("k", 6), ("v", 5)))
    q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    step = softplus(layer.decay.proj(x) + layer.decay.bias).view(q.shape)
    alpha, beta = (-layer.decay.log_rate.exp()[:, None] * step).exp(), layer.beta_proj(x).sigmoid()
    state, outs = x.new_zeros(4, 6, 5), []
    for t in range(len(x)):
        key, rate = k[t, :, :, None], beta[t, :, None, None]
        erase = torch.eye(6, device=DEVICE) - rate * key * key.mT
        state = erase @ alpha[t].diag_embed() @ state + rate * key * v[t, :, None]
        outs.append((q[t, :, :, None] * state).sum(1) / 6**0.5)
    gate = layer.gate_proj(x).sigmoid().view(v.shape)
    return rms_norm(torch.stack(outs), 1e-6) * layer.norm.weight * gate


def mamba2_by_the_paper(layer, x):
    C, B, u = (convolved_heads(layer, x, *part) for part in (("q", 6), ("k", 6), ("v", 4)))
    dt = softplus(layer.decay.proj(x) + layer.decay.bias)[..., None, None]
    A, state, outs = -layer.decay.log_rate.exp()[:, None, None], 0, []
    for t in range(len(x)):
        state = (dt[t] * A).exp() * state + dt[t] * B[t, :, :, None] * u[t, :, None]
        outs.append((C[t, :, :, None] * state).sum(1) + layer.skip.weight[:, None] * u[t])
    gated = torch.stack(outs).flatten(1) * silu(layer.gate_proj(x))
    return rms_norm(gated.view(len(x), 2, -1), 1e-5).flatten(1) * layer.norm.weight


GLA = {"decay": "channel", "feature_map": "identity", "normalize": False}
KDA = {"decay": "channel", "num_value_heads": 4, "value_dim": 5}


@pytest.mark.parametrize(
    ("make", "definition"),
    [
        (lambda: LinearAttention(12, 2, **GLA), gla_by_the_paper),
        (lambda: GatedDeltaNet(12, 2, **KDA), kda_by_the_paper),
        (lambda: Mamba2(12, 6, state_dim=6, num_groups=2), mamba2_by_the_paper),
    ],
    ids=["gla", "kda", "mamba2"],
)
def test_a_layer_and_its_gradients_are_its_papers(make, definition):
    layer, (x, d_y) = with_random_weights(make()), randn(2, 70, 12, dtype=torch.float64)
    leaves = [x.requires_grad_(), *layer.parameters()]
    ys = layer(x[None])[0], layer.o_proj(definition(layer, x).flatten(1))
    ours, theirs = ([y, *torch.autograd.grad(y, leaves, d_y)] for y in ys)
    for result, wanted in zip(ours, theirs, strict=True):
        assert_near(result, wanted)


def test_scalars_share_a_graph_and_are_never_stale():
    class Clamp(torch.nn.Module):
        def __init__(self, bound):
            super().__init__()
            self.bound = Scalar(bound, device=DEVICE)

        def forward(self, x):
            return (x * self.bound()).clamp(max=self.bound())

    x = torch.ones(3, device=DEVICE)
    assert torch.compile(Clamp(1), fullgraph=True)(x).tolist() == [1] * 3
    with torch.compiler.set_stance("fail_on_recompile"):
        for bound in 2, 3, 4:
            module = Clamp(bound)
            compiled = torch.compile(module, fullgraph=True)
            assert compiled(x).tolist() == [bound] * 3
            module.bound.set(torch.tensor([bound / 2]))
            assert compiled(x).tolist() == [bound / 2] * 3


def test_a_scalar_survives_casts_meta_and_saving():
    scalar = Scalar(1.001, device=DEVICE).to(torch.bfloat16)
    before, address = scalar(), scalar.value.data_ptr()
    assert before == torch.tensor(1.001)
    scalar.set(3)
    assert (before != 3, scalar() == 3, scalar.value.data_ptr()) == (True, True, address)
    other = Scalar(5, device="meta").to_empty(device=DEVICE)
    other.reset_parameters()
    assert other() == 5
    other.load_state_dict(scalar.state_dict())
    assert other() == 3


@pytest.mark.parametrize(
    ("value", "error"),
    [("1", TypeError), (torch.ones(2), ValueError), (np.int64(2**24 + 1), ValueError)],
)
def test_a_scalar_refuses(value, error):
    with pytest.raises(error, match=r"must be|only up to"):
        Scalar(0).set(value)
