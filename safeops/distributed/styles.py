"""Plans for the layers, as styles for torch's `parallelize_module`."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import get_process_group_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from safeops._backend import Backend
from safeops.conv.across_ranks import convolve_across_ranks
from safeops.distributed.sequence import process_group, sequence_parallel_linear_attention
from safeops.nn.layer import Layer, LowRank
from safeops.nn.mamba2 import GroupNorm, Mamba2
from safeops.nn.recurrent import RecurrentLayer
from safeops_kernels.args import ConvInputs

_GATHERED = ("gate_proj.down", "decay.proj.down")  # Every head reads all of a low rank.
_COLUMNS = (
    "q_proj",
    "k_proj",
    "v_proj",
    "gate_proj",
    "beta_proj",
    "decay.proj",
    "gate_proj.up",
    "decay.proj.up",
)
_BY_HEAD = ("q_conv", "k_conv", "v_conv", "decay", "skip")
_SHARED = ("q_norm", "k_norm", "norm")


class HeadParallel(ParallelStyle):
    """Tensor parallelism for any of our layers: each rank gets some heads, and a cache of those.

    Args:
        input_layout, output_layout: Of x and the result across the ranks. They default to
            `Replicate()`. Use `Shard(1)` beside torch's `SequenceParallel` norms.
        use_local_output: Return a plain tensor, not a DTensor.
    """

    def __init__(
        self,
        *,
        input_layout: Placement | None = None,
        output_layout: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layout, self.output_layout = input_layout or Replicate(), output_layout
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_layer(module, device_mesh.size())
        if isinstance(time := getattr(module, "across_ranks", None), _TimeSlices):
            _check_apart(device_mesh, 0, time.mesh)
        children, source = dict(module.named_modules()), self.src_data_rank
        rows = RowwiseParallel(
            output_layouts=self.output_layout, use_local_output=self.use_local_output
        )
        plan: dict[str, ParallelStyle] = {"o_proj": rows}
        for name, child in children.items():
            if name in _GATHERED:
                plan[name] = ColwiseParallel(output_layouts=Replicate())
            elif name in _COLUMNS and not isinstance(child, LowRank):
                plan[name] = ColwiseParallel()
        parallelize_module(module, device_mesh, plan, src_data_rank=source)

        for name in filter(children.__contains__, (*_BY_HEAD, *_SHARED)):
            child = children[name]
            by_head = name in _BY_HEAD or isinstance(child, GroupNorm)
            placements = [Shard(0) if by_head else Replicate()]
            for key, x in child.named_parameters(recurse=False):
                shard = distribute_tensor(x, device_mesh, placements, src_data_rank=source)
                setattr(child, key, nn.Parameter(shard, x.requires_grad))
            for key, buffer in child.named_buffers(recurse=False):
                shard = distribute_tensor(buffer, device_mesh, placements, src_data_rank=source)
                setattr(child, key, shard)
        hook = partial(_replicate_input, device_mesh, self.input_layout)
        module.register_forward_pre_hook(hook, with_kwargs=True)
        return module


def _check_layer(layer: nn.Module, ranks: int) -> None:
    """Before anything is changed."""
    if not isinstance(layer, Layer):
        raise TypeError(
            f"HeadParallel takes a layer of safeops.nn, got {type(layer).__name__}. For a whole "
            "model, name its layers in the plan: {'blocks.*.mixer': HeadParallel()}."
        )
    for name, x in layer.named_parameters():
        owner = name.rpartition(".")[0]
        if isinstance(x, DTensor):
            raise ValueError(f"{name} is sharded already. Apply HeadParallel once, before FSDP.")
        if owner not in (*_COLUMNS, *_GATHERED, *_BY_HEAD, *_SHARED, "o_proj"):
            raise NotImplementedError(f"HeadParallel doesn't know how to shard {name}.")
    if (heads := layer.key_heads) % ranks:
        parts = "groups (num_groups)" if isinstance(layer, Mamba2) else "key heads"
        raise ValueError(f"The layer's {heads} {parts} must divide evenly among {ranks} ranks.")


def _check_apart(heads: DeviceMesh, axis: int, time: DeviceMesh) -> None:
    """Ranks with different heads would otherwise add up their states, and nothing would fail."""
    ours, theirs = map(get_process_group_ranks, (heads.get_group(axis), time.get_group()))
    if len(shared := sorted(set(ours) & set(theirs))) > 1:
        raise ValueError(
            f"HeadParallel and TimeParallel can't both split ranks {shared}. Give each its own "
            "dimension of a mesh."
        )


def _replicate_input(
    mesh: DeviceMesh, layout: Placement, _: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Once for all projections, so that x's gradient takes one collective, not one for each."""

    def replicate(x: Tensor) -> Tensor:
        whole = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [layout])
        return whole.redistribute(placements=[Replicate()])

    if args:
        return (replicate(args[0]), *args[1:]), kwargs
    return args, kwargs | {"x": replicate(kwargs["x"])}


class TimeParallel(ParallelStyle):
    """Sequence parallelism for a recurrent layer: each rank passes its own slice of time.

    The weights stay whole, so reduce their gradients over the ranks, as DDP and FSDP do.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, RecurrentLayer):
            raise TypeError(
                "TimeParallel takes a LinearAttention, a GatedDeltaNet or a Mamba2, got "
                f"{type(module).__name__}. For an Attention, use "
                "HeadParallel(input_layout=Shard(1), output_layout=Shard(1))."
            )
        if isinstance(weight := module.o_proj.weight, DTensor):
            for axis, placement in enumerate(weight.placements):
                if placement.is_shard(1):  # HeadParallel's
                    _check_apart(weight.device_mesh, axis, device_mesh)
        module.across_ranks = _TimeSlices(device_mesh)
        return module


class _TimeSlices:
    """A layer's `AcrossRanks`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return sequence_parallel_linear_attention(q, k, v, self.mesh, **options)[0]

    def convolve(self, inputs: ConvInputs, backend: Backend) -> Tensor:
        return convolve_across_ranks(inputs, backend, process_group(self.mesh))
