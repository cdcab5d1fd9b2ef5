"""KVCache beside SDPA or its own plain form, and StateCache beside ops that return a new state."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from safeops import CacheIndex, KVCache, StateCache, fla
from safeops.cache import reference
from safeops_bench.cases.linear import DeltaToken, fla_recurrent, recurrent_step
from safeops_bench.harness.case import Case, Contender, Setup, for_reference, total_bytes

PAGE_SIZE = 16
ROTARY_DIM = 64  # the entries of a latent cache's key that are no part of its value
SDPA_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
EAGER_STATE_STEPS = 256  # after so many, a sequence starts again at position 0


def _filled(
    k: Tensor, v: Tensor | None, capacity: int, variant: str = "plain", **options: Any
) -> tuple[KVCache, Tensor | None]:
    """A cache that holds these tokens, and its page table. Pages are in random order."""
    batch, live, kv_heads, dim = k.shape
    dtype, table = torch.float8_e4m3fn if variant == "fp8" else k.dtype, None
    options |= {"dtype": dtype, "device": k.device}
    if variant == "paged":
        pages = batch * math.ceil(capacity / PAGE_SIZE)
        cache = KVCache.paged(pages, PAGE_SIZE, kv_heads, dim, **options)
        table = torch.randperm(pages, dtype=torch.int32, device=k.device).view(batch, -1)
    else:
        cache = KVCache(batch, capacity, kv_heads, dim, **options)
    cache.write(k, v, CacheIndex(torch.arange(live, device=k.device), page_table=table))
    return cache, table


def _random_tokens(setup: Setup, queries: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """q for the last few live tokens, k and v for all of them, and q's positions."""
    batch, live, heads, kv_heads, dim = setup.sizes("batch", "live", "heads", "kv_heads", "dim")
    k, v = setup.randn(2, batch, live, kv_heads, dim)
    positions = torch.arange(live - queries, live, device=setup.device).repeat(batch, 1)
    return setup.randn(batch, queries, heads, dim), k, v, positions


def _expected(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> list[Tensor]:
    q, k, v = map(for_reference, (q, k, v))
    return [reference.attend(k, v, q, positions, torch.arange(len(q)))]


def _attend(cache: KVCache, table: Tensor | None, q: Tensor, positions: Tensor) -> Tensor:
    return cache.attend(q, CacheIndex(positions, page_table=table))


def _heads_first(x: Tensor, slots: int) -> Tensor:
    """Keys or values in SDPA's own layout, at the start of a buffer with so many slots."""
    return pad(x.transpose(1, 2), (0, 0, 0, slots - x.shape[1])).contiguous()


def _sdpa(
    q: Tensor, *_: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, kernel: str = ""
) -> Tensor:
    """For k and v with heads first. q is one token, or all of them."""
    with sdpa_kernel(SDPA_KERNELS[kernel]) if kernel else nullcontext():
        if q.shape[1] > 1 or (q.is_cuda and q.dtype != torch.float32 and kernel != "efficient"):
            return scaled_dot_product_attention(
                q.transpose(1, 2), k, v, mask, is_causal=q.shape[1] > 1, enable_gqa=True
            ).transpose(1, 2)
        # SDPA's other kernels are faster when the heads of a GQA group pose as several queries.
        groups = q.view(len(q), k.shape[1], -1, q.shape[3])
        return scaled_dot_product_attention(groups, k, v, mask).reshape(q.shape)


def _write_and_cudnn(
    q: Tensor, *_: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """All that our prefill does, except for checking the positions."""
    k, v = (x[:, :, : k.shape[1]].copy_(new.transpose(1, 2)) for x, new in ((keys, k), (values, v)))
    return _sdpa(q, k=k, v=v, kernel="cuDNN")


def _sdpa_peers(k: Tensor, v: Tensor, capacity: int, variant: str) -> list[Contender]:
    """Their layout, slices and mask are all made before the clock starts."""
    live, prefill, peers = k.shape[1], variant == "prefill", []
    k, v = (_heads_first(x, live if prefill else capacity) for x in (k, v))
    if variant == "plain":
        mask = k.new_zeros(len(k), 1, 1, capacity)
        mask[..., live:] = -torch.inf
        peers.append(Contender("masked SDPA", partial(_sdpa, k=k, v=v, mask=mask)))
    name = "causal SDPA" if prefill else "sliced SDPA"
    sliced = partial(_sdpa, k=k[:, :, :live], v=v[:, :, :live])
    peers.append(Contender(name, sliced))
    if k.is_cuda and k.dtype != torch.float32 and variant != "paged":
        kernels = ("flash", "cuDNN") if prefill else SDPA_KERNELS
        peers += [Contender(f"{name}, {x}", partial(sliced, kernel=x)) for x in kernels]
    return peers


def attention(setup: Setup) -> Iterator[Case]:
    """One decode step's attention, or a prefill with its write."""
    batch, capacity, live, kv_heads, dim = setup.sizes(
        "batch", "capacity", "live", "kv_heads", "dim"
    )
    variant, prefill = setup.variant, setup.variant == "prefill"
    q, k, v, positions = _random_tokens(setup, queries=live if prefill else 1)
    cache, table = _filled(k, v, capacity, variant)
    held_k, held_v = (
        reference.through_fp8(for_reference(x)) if variant == "fp8" else x for x in (k, v)
    )

    def ours(q: Tensor, positions: Tensor) -> Tensor:
        out: Tensor = cache(q, k, v, positions) if prefill else _attend(cache, table, q, positions)
        return out

    peers = []
    if variant in ("paged", "fp8", "roomy"):
        slots = min(capacity, 4 * live) if variant == "roomy" else capacity
        name = f"safeops, capacity {slots}" if variant == "roomy" else "safeops, plain"
        plain, _ = _filled(held_k.to(k), held_v.to(v), slots)
        peers.append(Contender(name, partial(_attend, plain, None)))
    if variant in ("plain", "paged", "prefill"):
        peers += _sdpa_peers(k, v, capacity, variant)
    if prefill and setup.on_cuda and setup.dtype != torch.float32:
        own = {"keys": _heads_first(k, capacity), "values": _heads_first(v, capacity)}
        peers.append(Contender("write + cuDNN", partial(_write_and_cudnn, k=k, v=v, **own)))
    vector_bytes = dim + 4 if variant == "fp8" else dim * setup.dtype.itemsize
    yield Case(
        "KVCache",
        {"plain": "decode attention", "prefill": "prefill"}.get(variant, f"decode, {variant}"),
        setup.shape,
        inputs=(q, positions),
        expected=_expected(q, held_k, held_v, positions),
        bytes_moved=2 * (1 + prefill) * batch * live * kv_heads * vector_bytes + 2 * q.nbytes,
        ours=Contender("safeops", ours, compiled=setup.compiled),
        peers=peers,
    )


def _latent_by_matmuls(q: Tensor, *_: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For one token. Each product reads the latents once, for all heads."""
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    return torch.matmul(scores.softmax(3), v)


def _latent_by_sdpa(q: Tensor, *_: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For one token, the heads pose as queries."""
    if q.shape[1] == 1:
        return scaled_dot_product_attention(q, k, v)
    k, v = (x.expand(-1, q.shape[2], -1, -1) for x in (k, v))
    return scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=True).transpose(1, 2)


def latent_attention(setup: Setup) -> Iterator[Case]:
    """Attention on a latent cache, for one decode step or for a prefill. The write is not timed."""
    batch, live, heads, dim = setup.sizes("batch", "live", "heads", "dim")
    variant, queries = setup.variant, live if setup.variant == "prefill" else 1
    q = setup.randn(batch, queries, heads, dim + ROTARY_DIM)
    k = setup.randn(batch, live, 1, dim + ROTARY_DIM)
    positions = torch.arange(live - queries, live, device=setup.device).repeat(batch, 1)
    cache, table = _filled(k, None, live, variant, value_dim=dim, latent=True)
    held = reference.through_fp8(for_reference(k)) if variant == "fp8" else k

    keys = held.to(k).transpose(1, 2)
    given = {"k": keys, "v": keys[..., :dim]}
    peers = [Contender("SDPA", partial(_latent_by_sdpa, **given))]
    if queries == 1:
        peers.append(Contender("two matmuls", partial(_latent_by_matmuls, **given)))
    vector_bytes = k.shape[3] + 4 if variant == "fp8" else k.shape[3] * k.itemsize
    tasks = {"plain": "latent decode", "prefill": "latent prefill"}
    yield Case(
        "KVCache",
        tasks.get(variant, f"latent decode, {variant}"),
        setup.shape,
        inputs=(q, positions),
        expected=_expected(q, held, held[..., :dim], positions),
        bytes_moved=batch * live * vector_bytes + total_bytes(q, q[..., :dim]),
        ours=Contender("safeops", partial(_attend, cache, table), compiled=setup.compiled),
        peers=peers,
    )


def eager_kv_call(setup: Setup) -> Case:
    """Writes one token and attends. Every call is at the same position, like a rollback."""
    capacity, live = setup.sizes("capacity", "live")
    q, k, v, positions = _random_tokens(setup, queries=1)
    cache, table = _filled(k[:, :-1], v[:, :-1], capacity, setup.variant)
    keys, values = (_heads_first(x[:, :-1], capacity) for x in (k, v))

    def by_hand(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys[:, :, live - 1], values[:, :, live - 1] = k[:, 0], v[:, 0]
        return _sdpa(q, k=keys[:, :, :live], v=values[:, :, :live])

    return Case(
        "KVCache",
        "eager call, paged" if setup.variant == "paged" else "eager call",
        setup.shape,
        inputs=(q, k[:, -1:].clone(), v[:, -1:].clone()),
        expected=_expected(q, k, v, positions),
        bytes_moved=total_bytes(k, v) + 2 * q.nbytes,
        ours=Contender("safeops", partial(cache, index=CacheIndex(positions, page_table=table))),
        peers=[Contender("write + sliced SDPA", by_hand)],
        host_bound=True,
    )


def _state_case(setup: Setup, next_index: Callable[[StateCache, Tensor], CacheIndex]) -> Case:
    """Rows are in random order, and start at position 1: at 0, a call wouldn't read the state."""
    token, (batch, heads, dim) = DeltaToken.random(setup), setup.sizes("batch", "heads", "dim")
    cache = StateCache(batch, heads, dim, dim, device=setup.device)
    cache.states.normal_()
    cache.next_positions.fill_(1)
    rows = torch.randperm(batch, device=setup.device)
    state = cache.states[rows]  # the peers get the states in the batch's order

    def ours(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        return cache(q, k, v, next_index(cache, rows), log_decay=g, beta=beta, qk_l2norm=True)

    out, _ = token.expected(state)
    no_cache = recurrent_step(fla.fused_recurrent_gated_delta_rule, state, out_only=True)
    return Case(
        "StateCache",
        "decode step",
        setup.shape,
        inputs=token,
        expected=[out],
        bytes_moved=token.bytes_moved(state),
        ours=Contender("safeops", ours),
        peers=[fla_recurrent(state, out_only=True), Contender("safeops, no cache", no_cache)],
    )


def state_step(setup: Setup) -> Iterator[Case]:
    """Each call reads its positions on the device, so each replay of a graph is the next step."""
    yield _state_case(setup, lambda cache, rows: CacheIndex(cache.next_positions[rows, None], rows))


def eager_state_call(setup: Setup) -> Case:
    """The positions are made beforehand, so that the time is the cache's alone."""
    shape, steps = (setup.shape["batch"], 1), [*range(1, EAGER_STATE_STEPS), 0]
    positions = cycle([torch.full(shape, step, device=setup.device) for step in steps])
    case = _state_case(setup, lambda _, rows: CacheIndex(next(positions), rows))
    case.task, case.host_bound = "eager call", True
    return case
