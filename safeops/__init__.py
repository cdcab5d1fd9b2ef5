"""Building blocks that stay right and fast under torch.compile."""

from safeops import fla, hf
from safeops.cache import CacheFullError, CacheIndex, KVCache, PageAllocator
from safeops.fsm import Segments, segment_fsm
from safeops.linear import linear_attention

__all__ = [
    "CacheFullError",
    "CacheIndex",
    "KVCache",
    "PageAllocator",
    "Segments",
    "fla",
    "hf",
    "linear_attention",
    "segment_fsm",
]
