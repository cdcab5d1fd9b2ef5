"""Every use of a private name of torch or Python is in this package."""

from safeops._compat.dispatch import in_forward_mode_ad, is_dtensor, is_exporting
from safeops._compat.frames import skipped, untraced
from safeops._compat.masks import make_block_mask
from safeops._compat.modules import (
    ModuleWithPrivateState,
    ModuleWithState,
    ModuleWithTables,
    alias_module,
    detach_buffers,
    has_forward_hooks,
    is_plain,
    modules_in_training,
    set_training,
    stand_in,
    without_hook,
)
from safeops._compat.numbers import constant, plain_tensors
from safeops._compat.pytrees import register_dataclass, register_namedtuple

__all__ = [
    "ModuleWithPrivateState",
    "ModuleWithState",
    "ModuleWithTables",
    "alias_module",
    "constant",
    "detach_buffers",
    "has_forward_hooks",
    "in_forward_mode_ad",
    "is_dtensor",
    "is_exporting",
    "is_plain",
    "make_block_mask",
    "modules_in_training",
    "plain_tensors",
    "register_dataclass",
    "register_namedtuple",
    "set_training",
    "skipped",
    "stand_in",
    "untraced",
    "without_hook",
]
