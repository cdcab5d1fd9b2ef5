"""Building blocks that stay right and fast under torch.compile."""

from safeops import fla, hf, nn
from safeops.cache import CacheFullError, CacheIndex, KVCache, PageAllocator, StateCache
from safeops.fsm import (
    ChatFormat,
    ChatPart,
    ChatSegmenter,
    ChatSegments,
    Segments,
    TokenFSM,
    segment_fsm,
)
from safeops.linear import linear_attention
from safeops.loops import scan, while_loop

__all__ = [
    "CacheFullError",
    "CacheIndex",
    "ChatFormat",
    "ChatPart",
    "ChatSegmenter",
    "ChatSegments",
    "KVCache",
    "PageAllocator",
    "Segments",
    "StateCache",
    "TokenFSM",
    "fla",
    "hf",
    "linear_attention",
    "nn",
    "scan",
    "segment_fsm",
    "while_loop",
]
