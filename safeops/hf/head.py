"""A transformers model in two steps: a view of its body, and what its forward does after that."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from safeops._compat import alias_module, has_forward_hooks
from safeops.fused.projections import is_plain_linear
from safeops.hf import attention
from safeops.hf.context import Plan, Port, Use
from safeops.hf.models import spec_of
from safeops.hf.parts import Path, along, children, find_body, find_layers, walk
from safeops.hf.subclass import is_stock
from safeops.hf.view import OUTPUTS_HOOK, Configs, connect, make_view, shallow_copy


def body_path(model: Any) -> Path:
    return find_body(model, find_layers(model, spec_of(model).layers))


def body_of(model: Any) -> Any:
    return along(model, body_path(model))[-1]


class _Given:
    """A body's outputs: these hidden states, and None for whatever else is asked of it."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, place: int) -> Tensor:
        return (self.last_hidden_state,)[place]

    def __getattr__(self, name: str) -> None:
        return None


def _pass_through(*_: object, inputs_embeds: Tensor, **__: object) -> _Given:
    return _Given(inputs_embeds)


def _with_body(model: Any, path: Path, body: Any) -> Any:
    """A shallow copy of the model, with another body."""
    configs = Configs()
    for name, holder in zip(path[::-1], along(model, path)[-2::-1], strict=True):
        configs.give(body := shallow_copy(holder, **{name: body}))
    return body


def make_head(model: Any, path: Path, view: Any) -> Any:
    """The model with a body that does nothing. Its own forward then scales and caps the logits."""
    idle = alias_module(view)
    idle.forward = _pass_through
    idle._forward_hooks, idle._forward_pre_hooks = OrderedDict(), OrderedDict()
    return _with_body(model, path, idle)


class CausalLMView(nn.Module):
    """A view and the rest of its model, under the names that they have in its `state_dict`."""

    _head_model: Any
    _has_stock_forward = True

    def __init__(self, model: Any, plan: Plan, adapter: str) -> None:
        super().__init__()
        self._plan, self._path = plan, body_path(model)
        *holders, body = along(model, self._path)
        if any(has_forward_hooks(holder, but=[OUTPUTS_HOOK]) for holder in holders):
            raise NotImplementedError(
                f"{adapter} can't serve {type(model).__name__}: it has forward hooks, which "
                "wouldn't run. Register them on its layers. If they are FSDP2's, call this inside "
                "safeops.distributed.unsharded(model)."
            )
        view, self._has_stock_forward = make_view(body), is_stock(model)
        for name, child in children(_with_body(model, self._path, view)).items():
            self.add_module(name, child)
        self._set_head(model, view)

    def _set_head(self, model: Any, view: Any) -> None:
        """The head model is no child, but has our children, and so follows one that is replaced."""
        head = vars(self)["_head_model"] = make_head(model, self._path, view)
        vars(head)[self._path[0]], head._modules = getattr(head, self._path[0]), self._modules

    @property
    def _body(self) -> Any:
        body = self
        for name in self._path:
            body = getattr(body, name)
        return body

    def _head(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head_model(inputs_embeds=hidden).logits
        return logits

    def _keeps_zeros(self) -> bool:
        """Whether the head is one linear layer with no bias. Stock scales and caps keep zeros."""
        head = self._head_model
        parts = [x for name, x in children(head).items() if name not in (self._path[0], "caches")]
        is_bare = self._has_stock_forward and not (head._parameters or head._buffers)
        return is_bare and len(parts) == 1 and is_plain_linear(parts[0])

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        attention.register()
        if "_body_name" in state:  # format 1
            self._upgrade(state["_body_name"])

    def _upgrade(self, name: str) -> None:
        """It had a cache for each layer, no port, and of the model only the body and `lm_head`."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        self._path, self._plan = (name,), tuple((Use(n),) for n in range(len(self.caches)))  # type: ignore[arg-type]
        view, port = self._body, Port()
        for _, module in walk(view):
            module.safeops_port = port
        connect(view)
        model = object.__new__(MODEL_FOR_CAUSAL_LM_MAPPING[type(view.config)])
        nn.Module.__init__(model)
        model.config, model.lm_head = view.config, self.lm_head
        model.add_module(name, view)
        self._set_head(model, view)
