"""Compiles a graph of dynamo's once more, outside dynamo, as its back end first compiled it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx

Compiled = Callable[..., Any]
CACHE_IGNORES_AUTOCAST_DTYPE = torch.__version__ < "2.13"  # AOTAutograd's, on disk
_CONFIGS = ("torch._functorch.config", "torch._inductor.config")


def copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that a back end's changes to the graph, or to its subgraphs, won't reach."""
    copied = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, child in list(copied.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copied, name, copy_module(child))
    return copied


def _changed(config: str) -> dict[str, Any]:
    """The settings that someone has given a value."""
    module = import_module(config)
    values = module.get_config_copy().items()
    return {name: x for name, x in values if x != module._config[name].default}


def _inside_splitter(compiler: Any) -> Any:
    """The back end to which DistributedDataParallel's hands its pieces, or else this one."""
    return getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)


def wants_cuda_graphs(compiler: Any) -> bool:
    options: dict[str, Any] = getattr(_inside_splitter(compiler), "get_compiler_config", dict)()
    return bool(options and options.get("triton.cudagraphs"))


@dataclass(frozen=True)
class Backend:
    name: str
    function: Callable[[fx.GraphModule, list[Any]], Compiled]
    options: dict[str, Any] = field(default_factory=dict)  # inductor's, from `mode` and `options`
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by their module's name

    @classmethod
    def current(cls, compiler: Any) -> "Backend":
        """The back end inside dynamo's wrappers, with the settings as they are now."""
        compiler = _inside_splitter(compiler)
        while (inner := getattr(compiler, "_torchdynamo_orig_backend", None)) is not None:
            compiler = _inside_splitter(inner)
        name = getattr(compiler, "compiler_name", None) or getattr(compiler, "__name__", "custom")
        is_inductor = isinstance(compiler, torch._TorchCompileInductorWrapper)
        options = dict(compiler.config) if is_inductor else {}
        return cls(name, compiler, options, {config: _changed(config) for config in _CONFIGS})

    def inductor_setting(self, name: str) -> Any:
        config = import_module(_CONFIGS[1])
        return self.name == "inductor" and self.options.get(name, getattr(config, name))

    def without_inductor(self) -> "Backend":
        """AOTAutograd alone: it traces the backward pass and chooses what to save."""
        function = torch._dynamo.lookup_backend("aot_eager")
        return replace(self, name="aot_eager", function=function, options={})

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any] | None = None) -> Compiled:
        """Compile for the shapes of `inputs`, or else for the symbolic ones that dynamo traced.

        Both passes are compiled now, without CUDA graphs, and with eager mode's random operators.
        """
        module = copy_module(module)
        options = {"fallback_random": True, "triton.cudagraphs": False}
        function = self.function
        if isinstance(function, torch._TorchCompileInductorWrapper):
            function = copy.copy(function)
            function.config = self.options | options
        with ExitStack() as stack:
            stack.enter_context(import_module("torch._dynamo.convert_frame").compile_lock)
            for config, settings in self.settings.items():
                stack.enter_context(import_module(config).patch(settings))
            functorch = import_module(_CONFIGS[0])
            stack.enter_context(functorch.patch(force_non_lazy_backward_lowering=True))
            return function(module, stack.enter_context(_tracing(module, inputs)))


@contextmanager
def _tracing(module: fx.GraphModule, inputs: Sequence[Any] | None) -> Iterator[list[Any]]:
    """Fake inputs, within the context in which dynamo calls a back end."""
    mode = None
    if inputs is None:
        inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        mode = torch._guards.detect_fake_mode(inputs)
    if mode is None:
        shapes = import_module("torch.fx.experimental.symbolic_shapes").ShapeEnv()
        mode = torch._subclasses.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        inputs = [
            mode.from_tensor(x, static_shapes=True) if isinstance(x, Tensor) else x for x in inputs
        ]
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield list(inputs)
