"""The named records that cross from safeops into a back end, whether Triton's or PyTorch's.

Shapes use B for the batch, T for time, N for sequences, H for query and key heads, HV for value
heads, K and V for head sizes, and D for the size of a KV cache's keys. Tokens may have any strides.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# Linear attention

L2NORM_EPS = 1e-6
PADDING, VALID, REFUSED = range(3)  # a token's status; it is refused if its index is bad


def state_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


class StateRows(NamedTuple):
    """For a StateCache, whose initial and final states are rows of one buffer."""

    sources: Tensor  # [N], the row that each sequence starts from, or −1 for zeros
    targets: Tensor  # [N], the row that gets its final state, or −1 for none
    status: Tensor  # [B, T], contiguous: PADDING, VALID or REFUSED


class StateShape(NamedTuple):
    """One head's state is a contiguous float32 [K, columns] matrix."""

    K: int
    V: int
    columns: int  # V, and with normalize one more for the sum of keys


class LinearInputs(NamedTuple):
    q: Tensor  # [B, T, H, K], like k
    k: Tensor
    v: Tensor  # [B, T, HV, V]
    initial_state: Tensor | None  # [N, HV, K, V + normalize], contiguous like every state
    log_decay: Tensor | None  # [B, T, HV], or [B, T, HV, K] for each key channel
    cu_seqlens: Tensor | None  # [N + 1], not yet validated unless it is on the CPU
    scale: float
    normalize: bool
    eps: float
    qk_l2norm: bool
    beta: Tensor | None = None  # [B, T, HV], for the delta rule
    state_rows: StateRows | None = None
    wy: Tensor | None = None  # see `delta.wy`: bytes that a forward pass fills for the backward one
    owns_v: bool = False  # whether the delta rule's backward pass may overwrite v

    @property
    def state_shape(self) -> StateShape:
        value_dim = self.v.shape[3]
        return StateShape(self.q.shape[3], value_dim, value_dim + self.normalize)

    @property
    def group(self) -> int:
        """GQA: how many value heads share one head of q and k."""
        return self.v.shape[2] // self.q.shape[2]

    @property
    def decays_by_channel(self) -> bool:
        return self.log_decay is not None and self.log_decay.ndim == 4

    @property
    def packed(self) -> int:
        """The number of packed sequences, or 0."""
        return 0 if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


class LinearOutputs(NamedTuple):
    out: Tensor  # like v
    final_state: Tensor | None
    denominator: Tensor | None  # [B, HV, T] and contiguous, with normalize


class LinearGradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    initial_state: Tensor | None
    log_decay: Tensor | None  # like the input, or [HV] for the sum over all tokens
    beta: Tensor | None = None


# What stands around linear attention in a layer. C is the convolution's channels, and W its width.


class ConvInputs(NamedTuple):
    x: Tensor  # [B, T, C]
    weight: Tensor  # [C, W]
    bias: Tensor | None = None  # [C]
    silu: bool = False
    cu_seqlens: Tensor | None = None  # as in `LinearInputs`
    positions: Tensor | None = None  # [B, T], in its place: each token's within its sequence


class ConvGradients(NamedTuple):
    x: Tensor  # contiguous, like the convolution's result
    weight: Tensor
    bias: Tensor | None


class Unconvolved(NamedTuple):
    """q, k and v as `[B, T, channels]`, before a convolution with SiLU, and its weights."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_weight: Tensor
    k_weight: Tensor
    v_weight: Tensor


class Gates(NamedTuple):
    """For `log_decay = −exp(log_rate) · softplus(step + step_bias)`, and maybe for beta."""

    step: Tensor  # [B, T, HV], or [B, T, HV, K] for each key channel
    log_rate: Tensor  # [HV]
    step_bias: Tensor  # [HV], or [HV, K]
    beta_logit: Tensor | None = None  # [B, T, HV], for `beta = beta_limit · sigmoid(beta_logit)`
    beta_limit: int = 1
    floor: float | None = None  # for `floor · sigmoid(exp(log_rate) · (step + step_bias))` instead


class GatedNorm(NamedTuple):
    """An RMS norm of each head's output, times `silu(gate)`."""

    norm_weight: Tensor  # [V], or [HV, V]
    eps: float
    gate: Tensor | None = None  # [B, T, HV, V]
    sigmoid: bool = False  # in place of silu
    gate_first: bool = False  # the gate scales the norm's input, as in Mamba-2


class SelectiveInputs(NamedTuple):
    """Of Mamba-1's scan. A group is a run of channels that share B and C."""

    x: Tensor  # [B, T, channels]
    dt: Tensor  # like x, in the state's dtype
    B: Tensor  # [B, T, groups, state_dim], like C
    C: Tensor
    rate: Tensor  # [channels, state_dim], the paper's A, in the state's dtype


class DeltaLayerStep(NamedTuple):
    """All that a gated delta layer has projected from one token of each sequence."""

    tokens: Unconvolved
    gates: Gates
    norm: GatedNorm


# Caches


class Index(NamedTuple):
    """A `CacheIndex` whose shapes have been checked."""

    positions: Tensor  # [B, T]
    rows: Tensor | None = None  # [N]; None for a paged cache
    page_table: Tensor | None = None  # [N, pages a sequence]; None for an unpaged cache
    cu_seqlens: Tensor | None = None  # [N + 1]
    # [N, 2]: the stamp of the token before each sequence's first, and the number that gives this
    # call's tokens their stamps, when added to their positions.
    stamps: Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.positions.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


class Pool(NamedTuple):
    """All that validating an index needs to know of a cache.

    A row of an unpaged cache counts as one page, which holds a whole sequence.
    """

    num_pages: int
    page_size: int
    fault: Tensor  # [1]: the last bad index met on the GPU
    window: int | None = None
    held: Tensor | None = None  # [rows, slots], for a ring: 1 + each slot's position, or 0
    ledger: Tensor | None = None  # see `cache.formats`

    def capacity(self, index: Index) -> int:
        """The slots that one sequence has."""
        return self.page_size * (1 if index.page_table is None else index.page_table.shape[1])

    @property
    def ring_slack(self) -> int:
        """The most tokens that a ring takes in a call, without overwriting what they see."""
        return self.page_size - (self.window or 0) + 1


class KVBuffers(NamedTuple):
    keys: Tensor  # [rows or pages, slots, H, D]
    fault: Tensor  # this, held, window and ledger are as in `Pool`
    values: Tensor | None = None  # [rows or pages, slots, H, V], or None in a latent cache
    key_scales: Tensor | None = None  # [rows or pages, slots, H], for fp8, like value_scales
    value_scales: Tensor | None = None
    held: Tensor | None = None
    window: int | None = None
    ledger: Tensor | None = None
    latent_dim: int = 0  # In a latent cache, a value is so many of its key's first entries.

    @property
    def value_dim(self) -> int:
        return self.latent_dim if self.values is None else self.values.shape[3]

    @property
    def width(self) -> int:
        """The numbers that are stored for each head of a token."""
        return self.keys.shape[3] + (0 if self.values is None else self.values.shape[3])

    @property
    def stored(self) -> list[tuple[Tensor, Tensor | None]]:
        """The keys and any values, each with its scales."""
        keys = self.keys, self.key_scales
        return [keys] if self.values is None else [keys, (self.values, self.value_scales)]

    def result_shape(self, q: Tensor) -> tuple[int, ...]:
        return *q.shape[:3], self.value_dim

    @property
    def pool(self) -> Pool:
        shape = self.keys.shape
        return Pool(shape[0], shape[1], self.fault, self.window, self.held, self.ledger)


class NewKV(NamedTuple):
    k: Tensor  # [B, T, H, D]
    v: Tensor | None = None  # [B, T, H, V], or None for a latent cache

    @property
    def tensors(self) -> list[Tensor]:
        return [self.k] if self.v is None else [self.k, self.v]


class Query(NamedTuple):
    q: Tensor  # [B, T, query heads, D]
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [query heads]

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale


class Progress(NamedTuple):
    """How far each row of a recurrent state, or of a convolution's history, has come."""

    next_positions: Tensor  # [rows]
    last_stamps: Tensor | None = None  # [rows], of the token before that position


class StateStep(NamedTuple):
    """What a StateCache needs to validate a call, and to move each row's position on."""

    pool: Pool
    cache_index: Index
    progress: Progress
    history_progress: Progress | None = None  # if the call moves the convolution on as well


LinearForward = Callable[[LinearInputs, LinearOutputs], None]


# Token state machines. A token's transition maps every state to the next. For a few states it is
# bit-packed into one int32, with a field of FIELD bits for each state. Both a field's place and its
# content are `state * FIELD`, so applying a transition is one shift and one mask.

FIELD = 5
FIELD_MASK = 2**FIELD - 1
MOST_PACKED_STATES = 31 // FIELD
MOST_SCANNED_STATES = 256  # A parallel scan's work grows with the states. More are walked in order.


def pack_step(step: Iterable[int]) -> int:
    return sum(following * FIELD << state * FIELD for state, following in enumerate(step))


class TableMachine(NamedTuple):
    transitions: Tensor  # [states, classes], uint8, or int16 above MOST_SCANNED_STATES
    token_classes: Tensor  # [vocabulary], int32
    start: int

    @property
    def states(self) -> int:
        return self.transitions.shape[0]


class MarkerMachine(NamedTuple):
    """A machine that needs no tensors, and so no copy to the GPU, which a graph couldn't capture.

    Besides states, it gives the count of start tokens, `state >= first_inside` and the end tokens.
    """

    ids: tuple[tuple[int, ...], ...]  # of start, end and newline tokens
    steps: tuple[int, ...]  # bit-packed transitions: for those three, and for other tokens
    states: int
    first_inside: int
    start: int = 0


class TokenBatch(NamedTuple):
    tokens: Tensor  # [B, T]
    state: Tensor | None = None  # [B]. A row whose state is no state gets −1 throughout
    mask: Tensor | None = None  # [B, T], bool, like reset
    reset: Tensor | None = None
    starts: Tensor | None = None  # [B]: the count of start tokens so far


# Sampling. N is the number of rows here, and V the size of the vocabulary.

SAMPLE_BLOCK = 256  # A draw picks a block of so many tokens, and then a token in it.
# SplitMix64, as int64: what its state grows by, and its output function's shifts and factors.
SPLITMIX_STEP = 0x9E3779B97F4A7C15 - 2**64
SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


class SampleSettings(NamedTuple):
    """`sample`'s arguments. None skips that setting's work, and without seeds all is greedy."""

    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    seeds: Tensor | None = None
    positions: Tensor | None = None
    allowed: Tensor | None = None


class Penalty(NamedTuple):
    """The repetition penalty."""

    factors: Tensor  # [N]
    seen: Tensor  # [slots, V], bool and contiguous
    slots: Tensor  # [N]: each row's place in that


class ClassMask(NamedTuple):
    """Row n may take token v if `table[starts[n] + classes[machines[n], v]] >= 0`."""

    table: Tensor  # flat
    starts: Tensor  # [N]
    classes: Tensor  # [machines, V], contiguous
    machines: Tensor  # [N]
    width: int  # Every class is below it, and the table goes on that far past every start.


class SampleInputs(NamedTuple):
    logits: Tensor  # [N, V]
    settings: SampleSettings
    penalty: Penalty | None = None
    class_mask: ClassMask | None = None


class Choice(NamedTuple):
    tokens: Tensor  # [N]; −1 for a row whose largest allowed logit isn't finite
    logprobs: Tensor  # [N], under the softmax of the logits as they were given
    sampled_logprobs: Tensor  # [N], under the distribution that was sampled
