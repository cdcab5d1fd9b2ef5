"""What the WY buffer holds for each chunk, and where."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import varlen
from safeops_kernels.common.primitives import ABSENT
from safeops_kernels.common.tile_io import QKV, Tokens
from safeops_kernels.delta import configs

# A chunk's gates are [GATES, C], with these rows.
GATES = tl.constexpr(configs.GATES)
LOG_LEAD = tl.constexpr(0)  # log₂
BETA = tl.constexpr(1)
UNIT = tl.constexpr(2)  # The largest β. In float16, A M is stored in multiples of it.
Q_NORM, K_NORM = tl.constexpr(3), tl.constexpr(4)  # inverses, or 1 without qk_l2norm
# The last three include the norm of the q or k that they go with. But in float16 a norm could take
# what it scales out of range, so there each tile of q and k is normalised when it is loaded.
READ = tl.constexpr(5)  # scale · lead
ERASE = tl.constexpr(6)  # −lead
WRITE = tl.constexpr(7)  # β · tail
K_SQUARES = WRITE  # ‖k‖², until that is derived
# This entry of UNIT's row ends up as log₂ of a bound on the norm of the chunk's transition matrix.
LOG_GAIN = tl.constexpr(1)
MERGED = tl.constexpr(2)  # And this one has `channel.levels.count_merged`, for all of its channels.

CHUNK_SIZES = ["T", "N", "H", "chunks", "group"]  # for do_not_specialize


class Decayed(NamedTuple):
    """With a decay for each channel, what the scans read in place of q and k. See `channel`."""

    readers: Tokens  # scale · lead · Q, normalised like the next two, with a head for each of v's
    writers: Tokens  # Mᵀ (β · tail · K)
    erasers: Tokens  # −lead · K, which is read only with beta
    totals: Tensor  # [slots, 2, BLOCK_K]: each chunk's whole decay, as from `split_decay`


class Chunked(NamedTuple):
    """A call in chunks, with its WY buffer. A *slot* is one chunk of one head."""

    inputs: LinearInputs
    config: configs.Config
    row: varlen.Segments  # with one segment for each row of the batch
    tokens: QKV
    gates: Tensor  # [slots, GATES, C]
    matrices: Tensor  # [slots, 2, C, C]: M and A M. Without beta, M isn't stored
    decayed: Decayed | None = None

    @property
    def sequences(self) -> int:
        return self.inputs.packed or self.row.batch

    @property
    def slots(self) -> int:
        return self.gates.shape[0]

    @property
    def sizes(self) -> dict[str, object]:
        """The keywords that every kernel takes."""
        return {
            "plan": self.row.plan,
            "T": self.row.length,
            "N": self.sequences,
            "H": self.row.heads,
            "chunks": self.slots // self.row.heads,
            "group": self.inputs.group,  # GQA: value heads for each head of q and k
        }

    @property
    def arguments(self) -> dict[str, object]:
        """The keywords for a kernel that reads q and k."""
        return self.sizes | {"qs": self.tokens.q, "ks": self.tokens.k, "gates": self.gates}

    @property
    def scan_arguments(self) -> dict[str, object]:
        """Those for a kernel that scans."""
        found = self.arguments | {"matrices": self.matrices}
        if self.decayed is None:
            return found | {"erasers": self.tokens.k, "totals": ABSENT}
        qs, ks, erasers, totals = self.decayed
        return found | {"qs": qs, "ks": ks, "erasers": erasers, "totals": totals, "group": 1}


@triton.jit
def matrix_at(matrices: tl.tensor, slot: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Pointers to matrix `slot` of a contiguous [slots, M, N] tensor."""
    return matrices + slot * (M * N) + (tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :])


@triton.jit
def gate_at(gates: tl.tensor, slot: tl.tensor, gate: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A pointer to the gate's entry for the chunk's first token."""
    return gates + slot * (GATES * C) + gate * C


@triton.jit
def load_gate(gates: tl.tensor, slot: tl.tensor, GATE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.load(gate_at(gates, slot, GATE, C) + tl.arange(0, C))


@triton.jit
def load_log_total(gates: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """log₂ of a chunk's whole decay."""
    return tl.load(gate_at(gates, slot, LOG_LEAD, C) + C - 1)
