from safeops.cache.index import CacheIndex
from safeops.cache.kv import KVCache

__all__ = ["CacheIndex", "KVCache"]
