"""The six promises of docs/compile-safe.md, for every block in blocks.py."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.contract.blocks import Layers, for_blocks
from tests.helpers import DEVICE, assert_near, largest_allocation, spy

# An op's back end is no part of its graph, so the default run leaves most checks to one of the two.
every_block = for_blocks(slow=["triton"])
op_blocks = for_blocks(lambda block: not block.is_loop, slow=["triton"])
gpu_blocks = for_blocks(lambda block: not block.is_loop)
LARGE = ["triton", "layers", "Decoder", "loop", "scan", "Chat"]


def assert_agree(result, expected):
    for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        if ours.dtype == torch.float8_e4m3fn:
            assert torch.equal(ours.float(), theirs.float())
        elif ours.is_floating_point():
            assert_near(ours, theirs)
        else:
            assert torch.equal(ours, theirs)


def with_twin(block):
    """An instance, and a copy to run in eager beside it."""
    module = block.build()
    return module, copy.deepcopy(module)


def run(block, function, inputs):
    """The outputs, and the gradients of a block that has them."""
    if not block.differentiable:
        with torch.no_grad():
            return function(*inputs)
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs, leaves = function(*inputs), [x for x in inputs if x.requires_grad]
    return outputs, torch.autograd.grad(sum(x.square().sum() for x in outputs), leaves)


@pytest.mark.quick_cases("*-torch")
@for_blocks()
def test_1_compiled_equals_eager(block):
    module, twin = with_twin(block)
    inputs = block.inputs(37)
    assert_agree(
        run(block, torch.compile(module, fullgraph=True), inputs), run(block, twin, inputs)
    )
    assert_agree(list(module.buffers()), list(twin.buffers()))


@pytest.mark.quick_cases("KVCache-torch", "linear_attention-torch")
@for_blocks(slow=LARGE)
def test_1_compiled_equals_eager_under_a_default_device(block):
    module, twin = with_twin(block)
    inputs = block.inputs(5)
    with torch.device(DEVICE):
        result = run(block, torch.compile(module, fullgraph=True), inputs)
    assert_agree(result, run(block, twin, inputs))


@for_blocks(slow=LARGE)
def test_2_new_values_and_instances_reuse_the_graph(block):
    counter = CompileCounterWithBackend("inductor")
    for _ in range(3):
        module, twin = with_twin(block)
        compiled = torch.compile(module, fullgraph=True, backend=counter)
        for _ in range(2):
            inputs = block.inputs(1)
            assert_agree(run(block, compiled, inputs), run(block, twin, inputs))
    assert counter.frame_count == 1


@pytest.mark.quick_cases("KVCache-paged-torch", "linear_attention-delta-torch", "*fsm-torch")
@for_blocks(slow=["triton", "layers", "Decoder", "loop"])
def test_2_new_lengths_reuse_a_dynamic_graph(block):
    module, twin = with_twin(block)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for length in (7, 2, 16, 65, 300):
        inputs = block.inputs(length)
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            result = run(block, compiled, inputs)
        assert_agree(result, run(block, twin, inputs))


@pytest.mark.quick_cases("*-torch", "segment_fsm-while_loop")
@every_block
def test_3_graph_size_ignores_the_length(block):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def graph_sizes(length):
        sizes = []

        def count_nodes(graph, _):
            parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
            sizes.append(sum(len(part.graph.nodes) for part in parts))
            if block.is_loop:  # what it saves for the backward pass has sizes that only a run gives
                return make_boxed_func(graph)
            values = [
                node.meta["val"] if node else None for node in graph.graph.output_node().args[0]
            ]
            # Only the graphs matter here, so running them is skipped.
            shapes = [None if x is None else (x.shape, x.stride(), x.dtype) for x in values]
            return make_boxed_func(
                lambda *_: [
                    x and torch.empty_strided(x[0], x[1], dtype=x[2], device=DEVICE) for x in shapes
                ]
            )

        torch.compiler.reset()
        backend = aot_autograd(fw_compiler=count_nodes)
        compiled = torch.compile(block.build(), fullgraph=True, dynamic=False, backend=backend)
        run(block, compiled, block.inputs(length))
        return sizes

    short = graph_sizes(32)
    assert len(short) == 1 + block.differentiable
    assert graph_sizes(32_768) == short


@pytest.mark.cuda
@gpu_blocks
@pytest.mark.parametrize("length", [1, 37])
def test_4_no_host_sync(block, length):
    module, twin = with_twin(block)
    inputs = block.inputs(length)
    if isinstance(module, Layers) and block.differentiable:
        run(block, module, inputs)  # compiles FlexAttention, and inductor syncs as it does
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run(block, module, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_agree(result, run(block, twin, inputs))


@pytest.mark.cuda
@gpu_blocks
def test_4_one_recording_in_200_steps(block):
    module, twin = with_twin(block)
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    with (
        spy(CUDAGraphTreeManager, "record_function") as record,
        spy(torch.cuda.CUDAGraph, "replay") as replay,
    ):
        for _ in range(200):
            torch.compiler.cudagraph_mark_step_begin()
            inputs = block.inputs(1)
            assert_agree(run(block, compiled, inputs), run(block, twin, inputs))
    graphs = 1 + block.differentiable  # the backward pass is a graph of its own
    assert record.call_count == graphs
    assert replay.call_count >= 198 * graphs
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert_agree(list(module.buffers()), list(twin.buffers()))


@pytest.mark.cuda
@gpu_blocks
@pytest.mark.parametrize("length", [1, 37])
def test_4_a_captured_graph_replays_with_new_values(block, length):
    module, twin = with_twin(block)
    static = block.inputs(length)
    for warm in (module, twin):
        run(block, warm, static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(block, module, static)
    for _ in range(5):
        inputs = block.inputs(length)
        tree_map(torch.Tensor.copy_, static, inputs)
        graph.replay()
        assert_agree(result, run(block, twin, inputs))


@pytest.mark.quick_cases("eager-*-torch", "static-*-torch")
@for_blocks(lambda block: block.has_cache, slow=["layers", "Decoder"])
@pytest.mark.parametrize("how", ["eager", "static", "dynamic", "with grad"])
def test_5_the_cache_is_never_copied_or_moved(block, how):
    module = function = block.build()
    if how != "eager":
        function = torch.compile(module, fullgraph=True, dynamic=how == "dynamic")
    addresses = [buffer.data_ptr() for buffer in module.buffers()]
    largest = max(module.buffers(), key=torch.numel)
    inputs = tree_map(
        lambda x: x.requires_grad_(how == "with grad" and x.is_floating_point()), block.inputs(5)
    )
    with torch.set_grad_enabled(how == "with grad"):
        function(*inputs)
        assert largest_allocation(lambda: function(*inputs)) < largest.nbytes // 8
    assert largest_allocation(largest.clone) >= largest.nbytes  # a copy would have shown
    assert [buffer.data_ptr() for buffer in module.buffers()] == addresses


@pytest.mark.quick_cases("*-torch")
@for_blocks(lambda block: block.has_cache)
def test_5_holds_on_the_paths_that_cuda_takes(block, like_cuda):
    test_5_the_cache_is_never_copied_or_moved(block, "eager")


class OpRecorder(TorchDispatchMode):
    """Keeps the first call of each safeops op."""

    supports_higher_order_operators = True  # FlexAttention is one

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "safeops":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


def permuted(x):
    """The same values, with the order of the strides reversed."""
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


@pytest.mark.quick_cases(
    "contiguous-*-delta-torch",
    "contiguous-KVCache-ring-torch",
    "contiguous-S*-torch",
    "contiguous-*fsm-torch",
)
@op_blocks
@pytest.mark.parametrize("layout", [torch.clone, permuted], ids=["contiguous", "permuted"])
def test_6_opcheck(block, layout, monkeypatch):
    allclose = torch.allclose  # which opcheck uses, and which takes no float8
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options)
    )
    module, inputs = block.build(), block.inputs(5)
    with OpRecorder() as recorder:
        run(block, module, inputs)
    assert recorder.calls
    for op, arguments in recorder.calls.items():
        differentiable = block.differentiable and "backward" not in op.name()
        arguments = tree_map_only(
            torch.Tensor,
            lambda x, on=differentiable: layout(x.detach()).requires_grad_(
                on and x.is_floating_point()
            ),
            arguments,
        )
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.quick_cases("False-*-torch", "False-Decoder", "True-KVCache-torch")
@op_blocks
@pytest.mark.parametrize("strict", [False, True])
def test_6_export_save_and_load(block, strict, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")  # no falling back to unsafe pickle
    module, twin = with_twin(block)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, block.inputs(5), strict=strict), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    held = dict(twin.named_buffers())
    for name, buffer in loaded.named_buffers():  # a program's caches start out blank
        buffer.copy_(held.get(name, buffer))
    for _ in range(2):
        inputs = block.inputs(5)
        assert_agree(run(block, loaded, inputs), run(block, twin, inputs))
