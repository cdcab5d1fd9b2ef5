"""flash-linear-attention 0.6's operators, with its arguments, defaults and state shapes.

They all run `linear_attention`, which picks its own algorithm. So fla's chunk, fused_chunk and
fused_recurrent forms differ here only in their arguments.
"""

from safeops.fla.delta_rule import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
)
from safeops.fla.gla import (
    chunk_gla,
    chunk_retention,
    chunk_simple_gla,
    fused_chunk_gla,
    fused_chunk_retention,
    fused_chunk_simple_gla,
    fused_recurrent_gla,
    fused_recurrent_retention,
    fused_recurrent_simple_gla,
    parallel_retention,
)
from safeops.fla.kda import chunk_kda, fused_recurrent_kda
from safeops.fla.linear_attn import (
    chunk_linear_attn,
    fused_chunk_linear_attn,
    fused_recurrent_linear_attn,
)

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_retention",
    "chunk_simple_gla",
    "fused_chunk_gla",
    "fused_chunk_linear_attn",
    "fused_chunk_retention",
    "fused_chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_retention",
    "fused_recurrent_simple_gla",
    "parallel_retention",
]
