"""Writes a script that shows a mismatch alone, for a bug report.

The script has the smallest piece of the graph that differs, on random inputs of the same layouts.
It is run in a new process before it is kept, so a script that is there has shown the mismatch.
"""

import copy
import itertools
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safeops.diagnostics.compare.difference import Difference
from safeops.diagnostics.compare.explain import operation_of, stage_of
from safeops.diagnostics.compare.narrow import SECONDS, Culprit
from safeops.diagnostics.compare.replay import Call, Part
from safeops.diagnostics.compare.script import Script
from safeops.diagnostics.compare.snapshot import isolated
from safeops.diagnostics.tensors import bytes_spanned, is_plain

_DIFFERS = "torch.compile differs from eager mode"
_TEMPLATE = '''"""{differs}{where}, in the {direction} pass.

The {stage} stage brings it in. Seen on torch {version}, on {device}.
"""

{script}


def make_inputs():
{inputs}


def run(function):
    torch.manual_seed(0)
    inputs, cotangents = make_inputs()
{run}


{settings}expected, found = run(graph), run(torch.compile(graph, {options}))
{check}
'''


@dataclass
class Repros:
    folder: Path
    with_data: bool

    def write(self, culprit: Culprit | None, direction: str) -> Path:
        """Raises, with the reason, if no script shows the mismatch."""
        if culprit is None or culprit.backend.name not in ("aot_eager", "inductor"):
            raise ValueError("it doesn't repeat with torch's own back ends")
        with tempfile.TemporaryDirectory() as scratch:
            script = Path(scratch, "mismatch.py")
            script.write_text(self._render(culprit, direction, script), encoding="utf-8")
            run = subprocess.run(
                [sys.executable, script],
                cwd=scratch,
                capture_output=True,
                timeout=SECONDS,
                check=False,
            )
            if f"AssertionError: {_DIFFERS}".encode() not in run.stderr:
                last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise ValueError(
                    "it doesn't show in a new process" + f" ({last})" * (run.returncode != 0)
                )
            return self._keep(script)

    def _keep(self, script: Path) -> Path:
        """Take the first free name. Other processes may be writing to the same folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = self.folder / f"mismatch_{number}.py"
            if not path.with_suffix(".pt").exists():
                with suppress(FileExistsError), path.open("xb") as file:
                    file.write(script.read_bytes())
                    break
        if self.with_data:
            shutil.move(script.with_suffix(".pt"), path.with_suffix(".pt"))
        return path

    def _render(self, culprit: Culprit, direction: str, path: Path) -> str:
        call, backend, script = culprit.call, culprit.backend, Script(with_data=self.with_data)
        script.add_graph("graph", call.module)
        values, cotangents = call.snapshot.values, list((call.cotangents or {}).values())
        if not all(is_plain(x) or isinstance(x, (int, float)) for x in values + cotangents):
            raise ValueError("an input isn't a plain tensor")
        if self.with_data:
            torch.save((values, cotangents), path.with_suffix(".pt"))
            inputs = ['return torch.load(__file__.removesuffix(".py") + ".pt")']
        else:
            inputs = _stand_ins(values, cotangents)
            call = _with_inputs(call, inputs)
        difference = call.check(call.compile(backend, dynamic=culprit.dynamic))
        if difference is None:
            raise ValueError("random inputs don't show it. --repro-data saves the real ones")
        options = backend.options | {"fallback_random": True} if call.is_random else backend.options
        options = {name: x for name, x in options.items() if name != "triton.cudagraphs"}
        settings = [
            (config, f"{config}.{name} = {x!r}\n")
            for config, changed in backend.settings.items()
            for name, x in changed.items()
            if isinstance(x, (bool, int, float))  # text may hold a path
        ]
        script.imports.update(f"import {config}" for config, _ in settings)
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return _TEMPLATE.format(
            differs=_DIFFERS,
            where="" if culprit.first is None else f" at `{operation_of(culprit.first)}`",
            direction=direction,
            stage=stage_of(culprit),
            version=torch.__version__,
            device=torch.cuda.get_device_name(call.gpus[0]) if call.gpus else "a CPU",
            script=script,
            inputs=_indented(inputs),
            run=_indented(_run(call, difference)),
            settings="".join(line for _, line in settings)
            + 'torch.set_float32_matmul_precision("high")\n' * tf32,
            options=f"backend={backend.name!r}, dynamic={culprit.dynamic}"
            + f", options={options}" * (bool(options) and backend.name == "inductor"),
            check=_check(difference),
        )


def _indented(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _random(x: Tensor, shape: list[int]) -> str:
    """All that it tells of the values is whether any is negative, or for integers, above 0."""
    like = f"dtype={x.dtype}, device='{x.device}'"
    if x.is_floating_point() or x.is_complex():
        is_positive = x.is_floating_point() and bool((x.float() >= 0).all())
        return f"torch.{'rand' if is_positive else 'randn'}({shape}, device='cpu').to({like})"
    return f"torch.randint({1 + bool(x.any())}, {shape}, device='cpu').to({like})"


def _stand_ins(values: list[Any], cotangents: list[Tensor]) -> list[str]:
    """The body of a function that makes random tensors with these layouts."""
    tensors = [x for x in values + cotangents if isinstance(x, Tensor)]
    sharing = Counter(x.untyped_storage() for x in tensors)
    lines, bases = [], dict[torch.UntypedStorage, str]()

    def expression(x: Any) -> str:
        if not isinstance(x, Tensor):
            return repr(x)
        storage = x.untyped_storage()
        if not x.numel() or (x.is_contiguous() and sharing[storage] == 1):
            return _random(x, list(x.shape))
        if storage not in bases:
            bases[storage] = f"base{len(bases)}"
            end = max(bytes_spanned(y).stop for y in tensors if y.untyped_storage() is storage)
            lines.append(f"{bases[storage]} = {_random(x, [end // x.itemsize])}")
        return f"{bases[storage]}.as_strided({list(x.shape)}, {x.stride()}, {x.storage_offset()})"

    for name, group in (("inputs", values), ("cotangents", cotangents)):
        items = [f"    {expression(x)}," for x in group]
        lines += [f"{name} = [", *items, "]"] if items else [f"{name} = []"]
    return [*lines, "return inputs, cotangents"]


def _with_inputs(call: Call, body: list[str]) -> Call:
    """The call, on what the script's own `make_inputs` gives."""
    scope: dict[str, Any] = {"torch": torch}
    exec(f"def make_inputs():\n{_indented(body)}", scope)
    with isolated([]):
        torch.default_generator.manual_seed(0)
        values, cotangents = scope["make_inputs"]()
    snapshot = copy.copy(call.snapshot)
    snapshot.values, snapshot.shared = values, {}
    parts = None if call.cotangents is None else dict(zip(call.cotangents, cotangents, strict=True))
    return replace(call, snapshot=snapshot, cotangents=parts)


def _run(call: Call, difference: Difference[Part]) -> list[str]:
    def name(part: Part) -> str:
        return f"{part.kind}s[{part.number}]"

    snapshot, (kind, number) = call.snapshot, difference.key
    lines = []
    if leaves := list(snapshot.is_leaf):
        lines.append(f"leaves = {{n: inputs[n].requires_grad_() for n in {leaves}}}")
    lines += [f"inputs[{n}] = inputs[{n}].clone()" for n in leaves if n in snapshot.written]
    modes = [
        f"torch.autocast({x!r}, {dtype})"
        for x, (on, dtype) in snapshot.modes.autocast.items()
        if on
    ]
    modes += ["torch.no_grad()"] * (not snapshot.modes.grad)
    lines += [f"with {', '.join(modes)}:"] * bool(modes)
    lines.append("    " * bool(modes) + "outputs = function(*inputs)")
    if difference.other is not None:
        a, b = (f"{name(part)}.untyped_storage()" for part in (difference.key, difference.other))
        return [*lines, f"return {a} is {b}"]
    if kind != "gradient":
        return [*lines, f"return {name(difference.key)}"]
    return [
        *lines,
        f"leaves[{number}].grad = torch.zeros_like(leaves[{number}])",
        f"torch.autograd.backward([{', '.join(map(name, call.cotangents or ()))}], cotangents)",
        f"return leaves[{number}].grad",
    ]


def _check(difference: Difference[Part]) -> str:
    if difference.other is not None:
        return f'assert found == expected, f"{_DIFFERS}. Memory is shared: {{found}}"'
    # A quarter of the difference that was found is still far more than rounding.
    tolerance = difference.size / 4 if 0 < difference.size < torch.inf else 0.1
    return (
        f"torch.testing.assert_close(\n"
        f"    found, expected, rtol=0, atol={tolerance:.2g}, equal_nan=True,\n"
        f'    msg=lambda text: f"{_DIFFERS}. {{text}}",\n)'
    )
