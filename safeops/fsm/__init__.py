from safeops.fsm.chat import ChatFormat, ChatPart, ChatSegmenter, ChatSegments
from safeops.fsm.segment import Segments, segment_fsm
from safeops.fsm.token_fsm import TokenFSM

__all__ = [
    "ChatFormat",
    "ChatPart",
    "ChatSegmenter",
    "ChatSegments",
    "Segments",
    "TokenFSM",
    "segment_fsm",
]
