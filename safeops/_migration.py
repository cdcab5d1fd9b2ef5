"""Opens pickles that name a class in a module that has since moved.

Pickle looks the module up in `sys.modules`, after importing its package, and so safeops itself.
"""

import sys

MOVED_MODULES = {
    "safeops.cache.state.module": "safeops.cache.state",
}


def alias_moved_modules() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in MOVED_MODULES.items()})
