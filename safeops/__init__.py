"""Building blocks that stay right and fast under torch.compile."""

from safeops import fla, hf
from safeops import nn as nn  # not in __all__, where it would hide torch's
from safeops._migration import alias_moved_modules
from safeops.cache import (
    CacheFullError,
    CacheIndex,
    KVCache,
    PageAllocator,
    StateCache,
    screen_index,
)
from safeops.conv import causal_conv1d
from safeops.diagnostics import watch
from safeops.engine import Completion, Engine, Event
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
from safeops.sampling import sample

__all__ = [
    "CacheFullError",
    "CacheIndex",
    "ChatFormat",
    "ChatPart",
    "ChatSegmenter",
    "ChatSegments",
    "Completion",
    "Engine",
    "Event",
    "KVCache",
    "PageAllocator",
    "Segments",
    "StateCache",
    "TokenFSM",
    "causal_conv1d",
    "fla",
    "hf",
    "linear_attention",
    "sample",
    "scan",
    "screen_index",
    "segment_fsm",
    "watch",
    "while_loop",
]

alias_moved_modules()
