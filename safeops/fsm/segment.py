"""`segment_fsm`, the five-state machine that finds messages between marker tokens."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from safeops._backend import BACKENDS, Backend, check_backend
from safeops._checks import check_device, check_switch, check_tensor
from safeops._compat import register_namedtuple
from safeops.fsm import ops
from safeops.fsm.token_fsm import check_tokens
from safeops.fsm.torch_scan import PackedScan, apply, compose, run_marker_machine
from safeops.loops import scan, while_loop
from safeops_kernels.args import TokenBatch

UNROLL = 8


class Segments(NamedTuple):
    """What `segment_fsm` says of each token. Every field is shaped like the tokens."""

    states: Tensor
    """int32, after the token: 0 outside, 1 header, 2 header's newline, 3 body, 4 closed."""
    seg_ids: Tensor
    """int32, the number of start tokens so far, this one included."""
    segment_mask: Tensor
    """bool, states ≥ 1; or ≥ 3 without `include_prefix`."""
    class_mask: Tensor
    """bool, the end tokens."""


register_namedtuple(Segments, "safeops.Segments")


def segment_fsm(
    tokens: Tensor,
    start_id: int | Sequence[int],
    end_id: int | Sequence[int],
    newline_id: int | Sequence[int],
    *,
    include_prefix: bool = True,
    previous: Segments | None = None,
    backend: Backend | Literal["scan", "while_loop"] = "auto",
) -> Segments:
    """Label messages of the form `<start> header <newline> body <end> <newline>`.

    Args:
        tokens: `[batch, time]` or `[time]`, of any integer dtype.
        start_id, end_id, newline_id: Each an int or a tuple of ints. No id has two meanings.
        include_prefix: Whether `segment_mask` covers the header too.
        previous: The result for the tokens just before, to continue from its last column.
        backend: "auto", "triton" and "torch" run a parallel prefix scan inside one op. "scan"
            and "while_loop" run on `safeops.scan` and `safeops.while_loop`.

    >>> segment_fsm(torch.tensor([1, 7, 3, 8, 9, 2, 3]), 1, 2, 3).states.tolist()
    [1, 1, 2, 3, 3, 4, 0]
    """
    check_backend(backend, (*BACKENDS, *LOOP_BACKENDS))
    check_tokens(tokens)
    check_switch("include_prefix", include_prefix)
    start_ids, end_ids, newline_ids = _marker_ids(
        tokens.dtype, start_id=start_id, end_id=end_id, newline_id=newline_id
    )
    markers = ops.Markers(start_ids, end_ids, newline_ids, include_prefix)
    state, count = (None, None) if previous is None else _last_column(previous, tokens)
    batched = tokens if tokens.ndim == 2 else tokens[None]

    if backend in LOOP_BACKENDS and tokens.numel() > 0:
        machine = ops.marker_machine(markers)
        ops.check_states(machine, state)
        batch = TokenBatch(batched, state, starts=count)
        fields = run_marker_machine(machine, batch, LOOP_BACKENDS[backend])
    else:
        backend = "torch" if backend in LOOP_BACKENDS else backend
        fields = ops.token_fsm(TokenBatch(batched, state), ops.Tables(), markers, count, backend)
    return Segments._make(fields if tokens.ndim == 2 else [field[0] for field in fields])


def _marker_ids(dtype: torch.dtype, **arguments: int | Sequence[int]) -> list[list[int]]:
    """Check each argument, and list those of its ids that a token of this dtype can equal."""
    meanings: dict[int, str] = {}
    for name, argument in arguments.items():
        group = argument if isinstance(argument, (tuple, list)) else [argument]
        if len(group) == 0:
            raise ValueError(f"{name} must hold at least one id, got {argument!r}.")
        for given in group:
            if isinstance(given, bool) or not isinstance(given, (int, Integral)):
                raise TypeError(
                    f"{name} must be an int or a tuple of ints, got {type(given).__name__}."
                )
            marker = operator.index(given)  # also makes torch.compile specialise on it
            if not -(2**63) <= marker < 2**63:
                raise ValueError(f"{name} must fit in int64, got {marker}.")
            if meanings.setdefault(marker, name) != name:
                raise ValueError(
                    f"An id must have one meaning, got {marker} in both {meanings[marker]} and "
                    f"{name}. Remove it from one."
                )
    limits = torch.iinfo(dtype)
    possible = [marker for marker in meanings if limits.min <= marker <= limits.max]
    return [[marker for marker in possible if meanings[marker] == name] for name in arguments]


def _last_column(previous: Segments, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the state and the count of start tokens that each row continues from."""
    if not isinstance(previous, Segments):
        raise TypeError(
            f"previous must be the Segments of the tokens before, got {type(previous).__name__}."
        )
    for name, x in (("previous.states", previous.states), ("previous.seg_ids", previous.seg_ids)):
        check_tensor(name, x, [torch.int32])
        check_device(name, x, "tokens", tokens.device)
        if x.ndim != tokens.ndim or x.shape[:-1] != tokens.shape[:-1]:
            raise ValueError(
                f"{name} must match tokens, {list(tokens.shape)}, in all but length, "
                f"got {list(x.shape)}."
            )
        if x.shape[-1] == 0:
            raise ValueError(
                "previous holds no tokens, so it has no state to continue from. "
                "Pass the last result that has some, or None at the start."
            )
    return previous.states[..., -1].reshape(-1), previous.seg_ids[..., -1].reshape(-1)


def _sequential_scan(num_states: int, transitions: Tensor, initial: Tensor) -> Tensor:
    def step(shifts: Tensor, transition: Tensor) -> tuple[Tensor, Tensor]:
        shifts = apply(transition, shifts)
        return shifts, shifts

    history: Tensor = scan(step, initial, transitions, dim=1, unroll=UNROLL)[1]
    return history


def _doubling_scan(num_states: int, transitions: Tensor, initial: Tensor) -> Tensor:
    """The Hillis-Steele scan, in which each round doubles the tokens that a transition covers.

    A round for each token would copy all the results so far, as the operator can't write in place.
    """
    t = torch.arange(transitions.shape[1], device=transitions.device)

    def double(reach: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        both = compose(num_states, [prefixes[:, (t - reach).clamp(min=0)], prefixes])
        return 2 * reach, torch.where(t >= reach, both, prefixes)

    _, prefixes = while_loop(lambda reach, _: reach <= t[-1], double, (t.new_ones(()), transitions))
    return apply(prefixes, initial[:, None])


# These back ends run in the graph, and not in an op.
LOOP_BACKENDS: dict[str, PackedScan] = {"scan": _sequential_scan, "while_loop": _doubling_scan}
