"""The rewriting of Hopper's matrix descriptors."""

from safeops_kernels.common.ptxas import split_descriptors
from tests.helpers import needs_triton, run_python

WIDE, NARROW = 0x8000_0020_0100_0000 - 2**64, 0xC000_0010_0080_0020 - 2**64
ADDRESS = "bfe.u32 %r2, %r1, 4, 14;\ncvt.u64.u32 %rd1, %r2;\n"
TWO_LAYOUTS = f"or.b64 %rd2, %rd1, {WIDE};\nadd.s64 %rd3, %rd1, {NARROW};\n"


def test_an_address_with_two_layouts_gets_its_descriptors_in_halves():
    start = "{ .reg .b32 low; cvt.u32.u64 low, %rd1;"
    assert split_descriptors(ADDRESS + TWO_LAYOUTS).splitlines()[2:] == [
        f"{start} or.b32 low, low, {0x0100_0000}; mov.b64 %rd2, {{low, {0x8000_0020}}}; }}",
        f"{start} add.s32 low, low, {0x0080_0020}; mov.b64 %rd3, {{low, {0xC000_0010}}}; }}",
    ]


def test_all_other_arithmetic_stays():
    for ptx in TWO_LAYOUTS, ADDRESS + TWO_LAYOUTS.replace(str(NARROW), str(WIDE + 64)):
        assert split_descriptors(ptx) == ptx


GUARDED = """
from unittest import mock
import torch
from safeops_kernels.common import ptxas
from safeops_kernels.loops.launch import pass_states
from tests.kernels.compile_offline import compile_for

with mock.patch.object(ptxas, "split_descriptors", side_effect=ptxas.split_descriptors) as split:
    compile_for(90, lambda _: pass_states(*torch.zeros(4, 2, 32)))
print(split.call_count)
"""


@needs_triton
def test_triton_assembles_the_rewritten_ptx(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert run_python("-c", GUARDED).strip() == "1"
