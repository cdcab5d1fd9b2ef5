from safeops.cache.index import CacheIndex
from safeops.cache.kv import KVCache
from safeops.cache.pages import CacheFullError, PageAllocator
from safeops.cache.screen import screen_index
from safeops.cache.state import StateCache

__all__ = ["CacheFullError", "CacheIndex", "KVCache", "PageAllocator", "StateCache", "screen_index"]
