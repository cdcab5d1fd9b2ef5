"""Compile every tile configuration for a GPU that need not be here, and print what each uses.

    python -m tests.kernels.compile_offline 90 linear [FOLDER]

The second argument names a file in offline/. A folder gets each kernel's PTX and binary, in the
order of their launches. Triton must not be in interpreter mode, so the tests run this in a
process of its own.
"""

import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from safeops_kernels.common import hardware

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def compile_for(capability, launch_all):
    """Call `launch_all`, compiling its kernels instead of running them."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernels.append(run(function, *args, **options | {"warmup": True}))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    gpu = hardware.Hardware(4, SHARED_MEMORY[capability], generation=capability // 10)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(hardware, "describe", return_value=gpu),
    ):
        launch_all(capability)
    return kernels


def exponentiates_an_fma(ptx):
    sums = set(re.findall(r"fma\.rn\.f32\s+(%\w+),", ptx))
    return not sums.isdisjoint(re.findall(r"ex2\.approx\S*\s+%\w+, (%\w+)", ptx))


def _registers_written(op):
    if tile := re.match(r"HGMMA\.64x(\d+)", op):
        return int(tile[1]) // 2
    if re.search(r"\.128|\.4$|HMMA", op):
        return 4
    return 2 if re.search(r"64|WIDE|\.2$|CS2R|^D", op) else 1


def reads_before_writing(kernel):
    """Whether descriptors may be made from an unwritten register, as in `common.ptxas`."""
    if "wgmma" not in kernel.asm["ptx"]:
        return False
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name])
    known = set()  # the registers that hold a value. Merely copying an unwritten one is harmless.
    for op, rest in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) ([^;]*);", sass.decode()):
        if not (target := re.match(r"(?:U?P\w, )*(U?R)(\d+)\b", rest)):
            continue
        is_known = known.issuperset(re.findall(r"\bU?R\d+", rest[target.end() :]))
        if op.startswith("UIADD3") and not is_known:
            return True
        written = {f"{target[1]}{int(target[2]) + n}" for n in range(_registers_written(op))}
        known = known - written if op in ("R2UR", "UMOV") and not is_known else known | written
    return False


def main(capability, block, folder=None):
    launches = import_module(f"tests.kernels.offline.{block}")
    kernels = compile_for(int(capability), launches.launch_all)
    for number, kernel in enumerate(kernels if folder else []):
        Path(folder, f"{number:03}_{kernel.name}.ptx").write_text(kernel.asm["ptx"])
        Path(folder, f"{number:03}_{kernel.name}.cubin").write_bytes(kernel.asm["cubin"])
    report = {
        "missed": sorted(launches.KERNELS - {kernel.name for kernel in kernels}),
        "limit": SHARED_MEMORY[int(capability)],
        "used": [(kernel.name, kernel.metadata.shared) for kernel in kernels],
        # Keys and values are the loads that take 16 bytes a thread past the L1 cache, or TMA.
        "prefetching": [
            any(copy in kernel.asm["ptx"] for copy in ("cp.async.cg", "cp.async.bulk.tensor"))
            for kernel in kernels
            if kernel.name == "kv_attention" and kernel.metadata.num_stages > 1
        ],
        "miscompiled": [x.name for x in kernels if reads_before_writing(x)],
        "fuses_scores": any(
            exponentiates_an_fma(x.asm["ptx"]) for x in kernels if x.name == "kv_attention"
        ),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
