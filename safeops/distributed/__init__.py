"""The layers and linear attention on many devices. `import safeops` alone doesn't load this."""

from safeops.distributed.fsdp import unsharded
from safeops.distributed.sequence import sequence_parallel_linear_attention
from safeops.distributed.styles import HeadParallel, TimeParallel

__all__ = ["HeadParallel", "TimeParallel", "sequence_parallel_linear_attention", "unsharded"]
