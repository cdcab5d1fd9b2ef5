"""What every path of the cache offers."""

from safeops_kernels.cache.attend import attend
from safeops_kernels.cache.locate import locate
from safeops_kernels.cache.screen import refusals
from safeops_kernels.cache.write import write

__all__ = ["attend", "locate", "refusals", "write"]
