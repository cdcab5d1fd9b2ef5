"""Keeps ptxas from miscompiling Hopper's matrix instructions, as versions before 13.1 can.

Those instructions find a tile in shared memory by a 64-bit descriptor: its address, plus a constant
that gives its layout. Where tiles of two layouts take turns at one address, ptxas may work out some
descriptors from a register that it only writes later. The result is silently wrong, or a crash.
Written as two halves of 32 bits, the same descriptors come out right.
"""

import re
from collections import defaultdict
from threading import RLock
from typing import Any

_ADDRESS = re.compile(r"bfe\.u32\s+(%r\d+), %r\d+, 4, 14;")
_WIDENING = re.compile(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);")
_DESCRIPTOR = re.compile(r"\b(add\.s|or\.b)64\s+(%rd\d+), (%rd\d+), (-?\d+);")
_KEY = "-split"  # goes into the key of Triton's cache. Change it with the rewriting
_compiling = RLock()


def split_descriptors(ptx: str) -> str:
    """Only those of an address that has several layouts."""
    addresses = set(_ADDRESS.findall(ptx))
    widened = {wide for wide, narrow in _WIDENING.findall(ptx) if narrow in addresses}
    layouts = defaultdict(set)
    for _, _, address, constant in _DESCRIPTOR.findall(ptx):
        if address in widened:
            layouts[address].add(int(constant) >> 32)

    def split(match: re.Match[str]) -> str:
        op, descriptor, address, constant = match.groups()
        high, low = divmod(int(constant) % 2**64, 2**32)
        if len(layouts[address]) < 2 or low >= 2**31:  # or the sum might carry
            return match[0]
        return (
            f"{{ .reg .b32 low; cvt.u32.u64 low, {address}; {op}32 low, low, {low}; "
            f"mov.b64 {descriptor}, {{low, {high}}}; }}"
        )

    return _DESCRIPTOR.sub(split, ptx)


def guard(kernel: Any) -> None:
    """Have Triton pass this kernel's PTX through `split_descriptors`."""
    if not hasattr(kernel, "_do_compile"):  # in the interpreter
        return

    def compile_guarded(*args: Any, **kwargs: Any) -> Any:
        from triton.backends.nvidia.compiler import CUDABackend

        with _compiling:
            kernel.hash = kernel.cache_key.removesuffix(_KEY) + _KEY
            assemble = CUDABackend.make_cubin
            CUDABackend.make_cubin = lambda self, ptx, *rest: assemble(
                self, split_descriptors(ptx), *rest
            )
            try:
                return type(kernel)._do_compile(kernel, *args, **kwargs)
            finally:
                CUDABackend.make_cubin = assemble

    kernel._do_compile = compile_guarded
