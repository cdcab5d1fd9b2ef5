"""State passing: finds the state at each segment boundary, so that all segments can run at once.

Over any tokens, the delta rule's effect on the state is affine:

    S_end = T S_start + H

`delta_segment_map` finds that map for each part of a segment. H is a scan from a state of zeros,
and the *transition* T a scan from the identity with values of zero. `delta_state_passing` then
chains the maps, in float32. The state's gradient G is found in the same way, backward in time.

A head that forgets needs less. The WY buffer has a bound on the norm of each chunk's transition.
Once the product of those bounds, up to the boundary, rounds to zero in float32, no earlier chunk is
scanned. That holds whatever the values are, so no size of theirs has to be assumed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import StateShape
from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import ABSENT, offsets, only_if
from safeops_kernels.common.state_io import load_state, nth_state, store_state
from safeops_kernels.common.tile_io import Tokens
from safeops_kernels.delta import configs, layout, segments
from safeops_kernels.delta.scans import scan_backward, scan_forward
from safeops_kernels.delta.segments import Cut, find_boundary, segment_of, some_chunks
from safeops_kernels.delta.task import SCAN_SIZES, make_task, tiles_for

_UNDERFLOWS = tl.constexpr(-150.0)  # 2 to this power is 0 in float32
_SEARCHED = tl.constexpr(128)  # chunks at a time
_CHAINED_COLUMNS = 32


class Maps(NamedTuple):
    """For one direction in time, each part's map, in the order of the boundaries."""

    vs: Tokens  # v, or for G, dO
    entering: Tensor  # [N, H, K, V], or absent
    states: Tensor  # [boundaries, R, H, K, V]: H, and once the maps are chained, the state
    transitions: Tensor  # [boundaries, R, H, K, K]
    linked: Tensor  # [boundaries, R, H]: whether the state depends on the part before


@triton.jit
def _place(cut: Cut, index: tl.tensor, part: tl.tensor, R: tl.tensor) -> tl.tensor:
    """Of a part that leads to the cut's boundary `index`."""
    return (cut.first_boundary + index).to(tl.int64) * R + part


# fmt: off
@triton.jit
def entering_state(
    own: tl.tensor, boundaries: tl.tensor, cut: Cut, h: tl.tensor, H: tl.tensor, R: tl.tensor,
    REVERSE: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Where a segment's scan starts from: its sequence's `own` state, or a boundary's."""
    state = nth_state(own, cut.n.to(tl.int64) * H + h, SIZE)
    if cut.index != (cut.segments - 1 if REVERSE else 0):
        index = cut.index if REVERSE else cut.index - 1
        state = nth_state(boundaries, _place(cut, index, R - 1, R) * H + h, SIZE)
    return state


@triton.jit
def _remembered(
    gates: tl.tensor, first_slot: tl.tensor, count: tl.tensor, reverse: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The fewest chunks at a scan's end that forget all before them, or else count + 1."""
    fewest, done, log_gain = count + 1, tl.zeros_like(count), 0.0
    while (done < count) & (fewest > count):
        back = done + tl.arange(0, _SEARCHED)
        slots = first_slot + tl.where(reverse, back, count - 1 - back)
        at = layout.gate_at(gates, slots, layout.UNIT, C) + layout.LOG_GAIN
        terms = tl.load(at, back < count, 0.0).to(tl.float32)
        sums = log_gain + tl.cumsum(terms, 0)
        fewest = tl.min(tl.where(sums <= _UNDERFLOWS, back, count)) + 1
        done, log_gain = done + _SEARCHED, log_gain + tl.sum(terms)
    return fewest


# fmt: off
@entry_point
@triton.jit(do_not_specialize=SCAN_SIZES)
def delta_segment_map(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    L: tl.tensor, R: tl.tensor, qs: Tokens, ks: Tokens, erasers: Tokens,
    gates: tl.tensor, totals: tl.tensor, matrices: tl.tensor,
    forward: Maps, backward: Maps,  # which may be None
    TILES: tl.constexpr,
) -> None:
    # fmt: on
    C: tl.constexpr = TILES.C
    blocks: tl.constexpr = TILES.blocks + (TILES.K + TILES.BLOCK_V - 1) // TILES.BLOCK_V
    DIRECTIONS: tl.constexpr = 1 if backward is None else 2
    block, task = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    h, reverse, task = task % H, task // H % DIRECTIONS == 1, task // H // DIRECTIONS
    # The parts nearest to a boundary have the most to do, so they start first.
    boundaries = tl.num_programs(0) // (blocks * H * DIRECTIONS * R)
    part, cut = R - 1 - task // boundaries, find_boundary(plan, T, N, L, R, task % boundaries, C)
    if cut.index >= cut.segments - 1:
        return

    # Chunks are counted back from the boundary. This part has near..far − 1.
    segment = segment_of(cut, cut.index + reverse.to(tl.int32), R, C)
    count, first_slot = tl.cdiv(segment.length, C), h.to(tl.int64) * chunks + segment.first_chunk
    needed = _remembered(gates, first_slot, count, reverse, C)
    near = (R - 1 - part) * cut.part_chunks
    far = tl.minimum(near + cut.part_chunks, tl.minimum(needed, count))
    # The sequence's own state enters at its far end.
    at_end = (cut.index == tl.where(reverse, cut.segments - 2, 0)) & (far == count)
    linked = (far < needed) & (near < count) & ~at_end
    maps = forward
    if backward is not None:  # noqa: SIM102 (known when compiling)
        if reverse:
            maps = backward
    place = _place(cut, cut.index, part, R) * H + h
    tl.store(maps.linked + place, linked.to(tl.int8), block == 0)
    of_transition = block >= TILES.blocks
    if (near >= far) | (of_transition & ~linked):
        return

    STATE: tl.constexpr = StateShape(TILES.K, TILES.V, TILES.V)
    TRANSITION: tl.constexpr = StateShape(TILES.K, TILES.K, TILES.K)
    i, j = tl.arange(0, TILES.BLOCK_K), block * TILES.BLOCK_V + tl.arange(0, TILES.BLOCK_V)
    key = j - TILES.blocks * TILES.BLOCK_V
    S = tl.where(key[:, None] == i[None, :], 1.0, 0.0)
    if at_end & (far < needed):
        own = nth_state(maps.entering, cut.n.to(tl.int64) * H + h, TILES.K * TILES.V)
        S = load_state(own, j, i, STATE, True)
    tokens = some_chunks(segment, tl.where(reverse, near, count - far), far - near, C)
    column = block * TILES.BLOCK_V
    work = make_task(tokens, h, column, chunks, group, qs, ks, erasers, gates, totals, matrices)
    if backward is not None and reverse:
        S = scan_backward(S, work, maps.vs, None, None, TILES)
    else:
        S = scan_forward(S, work, maps.vs, None, None, TILES)
    if of_transition:
        store_state(maps.transitions + place * (TILES.K * TILES.K), key, i, TRANSITION, True, S)
    else:
        store_state(maps.states + place * (TILES.K * TILES.V), j, i, STATE, True, S)


@triton.jit
def _order(step: tl.tensor, cut: Cut, R: tl.tensor, reverse: tl.tensor) -> tl.tensor:
    """Which of a sequence's parts comes at this step of its chain."""
    return tl.where(reverse, cut.segments - 2 - step // R, step // R).to(tl.int64) * R + step % R


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "N", "H", "L", "R"])
def delta_state_passing(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, L: tl.tensor, R: tl.tensor,
    forward: Maps, backward: Maps,
    K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # fmt: on
    blocks: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    DIRECTIONS: tl.constexpr = 1 if backward is None else 2
    block, task = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    h, reverse = task % H, task // H % DIRECTIONS == 1
    cut = find_boundary(plan, T, N, L, R, task // H // DIRECTIONS, C)
    if cut.index != 0:  # the program of a sequence's first boundary takes them all
        return
    maps = forward
    if backward is not None:  # noqa: SIM102 (known when compiling)
        if reverse:
            maps = backward
    i, j = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
    steps, first = (cut.segments - 1) * R, _place(cut, 0, 0, R) * H + h
    at, inside = offsets(i, V, j, 1), (i < K)[:, None] & (j < V)[None, :]
    square, in_square = offsets(i, K, i, 1), (i < K)[:, None] & (i < K)[None, :]

    # Each step loads what the next needs. A part that no later one links to holds garbage.
    S, place = tl.zeros([BLOCK_K, BLOCK_V], tl.float32), first
    own, transition = S, tl.zeros([BLOCK_K, BLOCK_K], tl.float32)
    # Two values, not one: Triton carries a name round a loop only if the first pass changes it.
    linked, next_linked = tl.full([], False, tl.int1), tl.full([], False, tl.int1)
    for step in range(-1, steps):
        next_place = first + _order(step + 1, cut, R, reverse) * H
        later = maps.linked + first + _order(step + 2, cut, R, reverse) * H
        later_linked = tl.load(later, step + 2 < steps, 0) != 0
        next_own = maps.states + next_place * (K * V) + at
        next_own = tl.load(next_own, only_if(step + 1 < steps, inside), 0.0)
        next_transition = maps.transitions + next_place * (K * K) + square
        next_transition = tl.load(next_transition, only_if(next_linked, in_square), 0.0)
        if linked:
            S = tl.dot(transition, S, own, input_precision=PRECISION)
            tl.store(maps.states + place * (K * V) + at, S, inside)
        else:
            S = own
        own, transition, place = next_own, next_transition, next_place
        linked, next_linked = next_linked, later_linked


def pass_states(
    chunked: layout.Chunked, schedule: configs.Schedule, *sources: tuple[Tokens, Tensor]
) -> list[Tensor]:
    """The boundaries' states, for `entering_state`. They are absent unless time is split.

    Args:
        sources: v and the initial state; and for G too, dO and the final state's gradient.
    """
    inputs, row, (K, V, _) = chunked.inputs, chunked.row, chunked.inputs.state_shape
    if schedule.segment_length >= row.length:
        return [ABSENT for _ in sources]
    count = segments.count_boundaries(row.batch, row.length, inputs.packed, schedule.segment_length)
    parts = count * schedule.parts * row.heads

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return inputs.v.new_empty(parts, *shape, dtype=dtype)

    maps = [Maps(*source, new(K, V), new(K, K), new(dtype=torch.int8)) for source in sources]
    shared = {"L": schedule.segment_length, "R": schedule.parts, "forward": maps[0]}
    shared["backward"] = maps[1] if maps[1:] else None
    # With G's tiles, a third stage would leave no room for a second program on a multiprocessor.
    scan = chunked.config.scan
    scan = scan._replace(stages=min(scan.stages, 2)) if maps[1:] else scan
    tiles = tiles_for(chunked, scan)
    delta_segment_map[(len(maps) * parts * (tiles.blocks + cdiv(K, scan.block_v)),)](
        **chunked.scan_arguments, **shared, TILES=tiles, num_warps=scan.warps
    )
    delta_state_passing[(len(maps) * count * row.heads * cdiv(V, _CHAINED_COLUMNS),)](
        **{name: chunked.sizes[name] for name in ("plan", "T", "N", "H")},
        **shared,
        K=K,
        V=V,
        C=tiles.C,
        BLOCK_K=tiles.BLOCK_K,
        BLOCK_V=_CHAINED_COLUMNS,
        # Tensor cores take each operand in two halves, and so twice the shared memory.
        PRECISION="tf32x3" if hardware.describe(inputs.v.device).fits_large_tiles else "ieee",
        num_warps=8,
    )
    return [x.states for x in maps]
