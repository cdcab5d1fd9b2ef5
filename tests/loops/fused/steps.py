"""Steps that fuse, the comparison with the Python loop, and random steps."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

from safeops import scan
from safeops_bench.harness.tolerance import TOLERANCE
from tests.helpers import DEVICE, randn
from tests.loops.plain import assert_same, gradients, plain_scan

fused_scan = partial(scan, backend="triton")
WIDE = torch.float32, torch.float64


def leaf(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype).requires_grad_()


def tokens(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def check(step, init, xs, closures=(), dtype=None, **options):
    """The fused scan has the Python loop's values and gradients."""
    inputs = [
        x for x in tree_leaves([init, xs, list(closures)]) if x is not None and x.requires_grad
    ]
    result, expected = (run(step, init, xs, **options) for run in (fused_scan, plain_scan))
    _assert_same_but_for_noise(result, expected, dtype)
    if inputs:
        _assert_same_but_for_noise(gradients(result, inputs), gradients(expected, inputs), dtype)


def _assert_same_but_for_noise(results, expected, dtype):
    """A tensor that has cancelled or died away is all rounding, so it need only be as small."""
    wide = [x for x in tree_leaves(expected) if x is not None and x.dtype in WIDE]
    largest = max((x.norm() for x in wide), default=0)

    def compare(ours, theirs):
        if theirs is not None and theirs.dtype in WIDE and ours.dtype == theirs.dtype:
            noise = 8 * torch.finfo(theirs.dtype).eps * largest
            if (
                ours.shape == theirs.shape
                and ours.norm() < noise < torch.inf
                and theirs.norm() < noise
            ):
                return
        assert_same(ours, theirs, dtype=dtype)

    tree_map(compare, results, expected)


def is_well_conditioned(step, init, xs, closures, **options):
    """Whether the Python loop in float32 is itself well within the tolerance, of float64."""
    tensors, found = tree_leaves([init, xs, closures]), []
    if tensors[0].dtype == torch.float64:
        return True
    for dtype in torch.float64, torch.float32:
        for x in tensors:
            x.data = x.data.to(dtype)
        result = plain_scan(step, init, xs, **options)
        leaves = [x.detach().clone() for x in tree_leaves(result)]
        found.append([*leaves, *gradients(result, [x for x in tensors if x.requires_grad])])
    bound = TOLERANCE[torch.float32] / 8
    return all((b - a).norm() <= bound * a.norm() for a, b in zip(*found, strict=True))


# Each recurrence returns (step, init, xs, closures), with time first.


def affine(length, batch=3, channels=37):
    xs = leaf(length, batch, channels), leaf(length, batch, channels)
    return lambda h, x: (x[0].sigmoid() * h + x[1],) * 2, leaf(batch, channels), xs, []


def advantages(length, batch=5):
    def step(advantage, x):
        advantage = x["delta"] + torch.where(x["done"], 0, 0.95 * advantage)
        return advantage, advantage

    xs = {"delta": leaf(length, batch), "done": tokens(40, length, batch) == 0}
    return step, leaf(batch), xs, []


def diagonal_rnn(length, batch=2, channels=5):
    weight, bias = leaf(channels), leaf(())
    step = lambda h, x: (torch.tanh(weight.sin() * h + x + bias), h)  # noqa: E731
    return step, leaf(batch, channels), leaf(length, batch, channels), [weight, bias]


def mamba(length, batch=2, channels=40, state=12):
    A = leaf(channels, state)

    def step(h, x):
        u, dt, B, C = x
        dt = F.softplus(dt)[..., None]
        h = torch.exp(-dt * A.exp()) * h + dt * u[..., None] * B[:, None]
        return h, (h * C[:, None]).sum(-1)

    xs = [leaf(length, batch, size) for size in (channels, channels, state, state)]
    return step, leaf(batch, channels, state), xs, [A]


def lstm(length, batch=19, size=24, dtype=torch.float32, norm=nn.Identity):
    layers = nn.ModuleList([nn.Linear(size, 4 * size), norm(4 * size)]).to(DEVICE, dtype)

    def step(carry, x):
        i, f, g, o = layers[1](x + layers[0](carry[0])).chunk(4, -1)
        c = f.sigmoid() * carry[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    init = leaf(batch, size, dtype=dtype), leaf(batch, size, dtype=dtype)
    return step, init, leaf(length, batch, 4 * size, dtype=dtype), list(layers.parameters())


def gru(length, batch=3, size=16):
    weight = (randn(size, 3 * size) / 4).requires_grad_()

    def step(h, x):
        (r, z, n), (a, b, c) = (h @ weight).chunk(3, 1), x.unbind(1)
        h = torch.lerp(torch.tanh(c + torch.sigmoid(a + r) * n), h, torch.sigmoid(b + z))
        return h, h

    return step, leaf(batch, size), leaf(length, batch, 3, size), [weight]


def linear_attention(length, batch=2, heads=3):
    def step(state, x):
        q, k, v = (part.view(batch, heads, -1) for part in x)
        state = 0.9 * state + torch.einsum("bhk,bhv->bhkv", k, v)
        return state, (q[:, :, None] @ state).flatten(1)

    xs = [leaf(length, batch, heads * size) for size in (8, 8, 10)]
    return step, leaf(batch, heads, 8, 10), xs, []


def shift_register(length, batch=3):
    taps = leaf(4)

    def step(window, x):
        window = torch.cat([x[:, None], window[:, :-1]], 1)
        return window, window @ taps

    return step, leaf(batch, 4), leaf(length, batch), [taps]


def hidden_markov(length, batch=3, states=5):
    """The forward algorithm beside Viterbi's, on an embedding of the tokens."""
    moves, emissions = leaf(states, states), leaf(7, states)

    def step(carry, token):
        total = (carry[0][:, :, None] + moves).logsumexp(1) + F.embedding(token, emissions)
        best, origin = (carry[1][:, :, None] + moves).max(1)
        return (total.log_softmax(1), (best + emissions[token]).tanh()), origin

    init = leaf(batch, states), leaf(batch, states)
    return step, init, tokens(7, length, batch), [moves, emissions]


def token_machine(length, batch=3):
    table = tokens(5, 5, 7)

    def step(carry, token):
        state = table[carry[0], token]
        return (state, carry[1] ^ (state == 2)), carry[1]

    return step, (tokens(5, batch), tokens(2, batch).bool()), tokens(7, length, batch), []


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


def spiking_neuron(length, batch=4):
    def step(voltage, current):
        voltage = 0.9 * voltage + current
        spike = Spike.apply(voltage - 1)
        return voltage - spike.detach(), spike

    return step, leaf(batch), leaf(length, batch), []


def shared_clock(length, batch=3):
    """A carry and a y that all lanes share, beside lanes that have nothing to do with the rest."""
    rate = leaf(())

    def step(carry, x):
        h, clock, other = carry
        return (h * clock.cos() + x, clock + rate, other.sin()), clock * rate

    return step, (leaf(batch, 20), leaf(()), leaf(7)), leaf(length, batch, 20), [rate]


RECURRENCES = {
    x.__name__: x
    for x in (
        *(affine, advantages, diagonal_rnn, mamba, lstm, gru, linear_attention, shift_register),
        *(hidden_markov, token_machine, spiking_neuron, shared_clock),
    )
} | {"norm_lstm": partial(lstm, norm=nn.LayerNorm)}


def _rolled(x):
    return torch.cat([x[..., 1:], x[..., :1] * 2], -1)


def _with_a_column_set(x, y):
    x = (x + 0 * y).clone()
    x[..., 0] = y[..., -1]
    return x


def _picked(x, y):
    x, y = torch.broadcast_tensors(x, y)
    return x.gather(-1, y.argmax(-1, keepdim=True))


# Each takes two tensors of three axes that broadcast, and the step's tables, and gives a third.
MOVES = [
    lambda x, y, _: x + y,
    lambda x, y, _: torch.sub(x, y, alpha=0.3),
    lambda x, y, _: x * y,
    lambda x, y, _: x / (1 + y.square()),
    lambda x, y, _: torch.maximum(x, y + 0.01),
    lambda x, y, _: torch.where(x > 0.1, y, -x),
    lambda x, y, _: F.silu(x) + F.gelu(y),
    lambda x, y, _: x.clamp(-0.5, 0.7) * y.detach(),
    lambda x, y, _: x * ((y * 3.3).long() % 3 - 1),
    lambda x, y, _: x.sum(-1, keepdim=True) * y,
    lambda x, y, _: x.mean(1, keepdim=True) + y,
    lambda x, y, _: x.amax(-1, keepdim=True) - y,
    lambda x, y, _: x.softmax(-1) + y,
    lambda x, y, _: (x + y[..., :1]).sum(-1, keepdim=True) / 3,
    lambda x, y, _: (x - y.mean(1, keepdim=True)).mean(1, keepdim=True),
    lambda x, y, _: _rolled(x) + y,
    lambda x, y, _: x[:, -1:] * y,
    lambda x, y, _: (x @ x.mT).sum(-1, keepdim=True).tanh() + y,
    lambda x, y, _: x.flatten(1).softmax(1).view(x.shape) * y,
    lambda x, y, _: _with_a_column_set(x, y),
    lambda x, y, _: _picked(x, y),
    lambda x, y, tables: x.expand(-1, -1, len(tables[0])) @ tables[0] + y,
    lambda x, y, tables: tables[1][(x.tanh() * 4.7).long()] + y,
]


def random_scan(rng):
    """The arguments and options of `check`, for a step of a few random moves."""
    dtype = rng.choice([torch.float64, torch.float32])
    sizes = rng.choice([1, 2, 35]), rng.choice([1, 3, 4, 18]), rng.choice([2, 5, 8, 16])
    length, dim = rng.randint(1, 7), rng.randint(0, 3)

    def tensor(*, full=False, timed=False):
        shape = [n if full or rng.random() < 0.7 else 1 for n in sizes]
        shape[dim:dim] = [length] * timed
        order = rng.sample(range(len(shape)), len(shape))  # of its strides
        x = randn(*(shape[axis] for axis in order), dtype=dtype)
        x = x.permute([order.index(axis) for axis in range(len(shape))])
        return x.requires_grad_(rng.random() < 0.8)

    init = [tensor(full=True).requires_grad_() for _ in range(rng.randint(1, 2))]
    xs = [tensor(timed=True) for _ in range(rng.randint(1, 3))]
    closures = [tensor() for _ in range(rng.randint(0, 2))]
    tables = (randn(sizes[2], sizes[2], dtype=dtype) / 3).requires_grad_(), leaf(5, dtype=dtype)
    count, moves = len(init + xs + closures), []
    for made in range(count, count + rng.randint(1, 6)):
        moves.append(
            (rng.choice(MOVES), rng.choice([made - 1, rng.randrange(made)]), rng.randrange(made))
        )
    ends = [-1, *(rng.randrange(count + len(moves)) for _ in range(3))]

    def step(carry, x):
        pool = [*carry, *x, *closures]
        for move, a, b in moves:
            pool.append(move(pool[a], pool[b], tables))
        new = [torch.tanh(pool[end] / 3 + h / 2) for h, end in zip(carry, ends)]  # noqa: B905
        return new, (pool[ends[2]], pool[ends[3]])

    return (step, init, xs, [*closures, *tables]), {"dim": dim, "reverse": rng.random() < 0.5}
