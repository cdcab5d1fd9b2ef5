"""Finds the parts of a transformers model: its body, and the decoder layers in that.

The body is the module that the model's forward calls before its head. In a multimodal model it
holds the text model beside the other towers.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from safeops._compat.wrappers import bare_module

Path = tuple[str, ...]
LAYER_LISTS = ("layers", "h", "blocks", "layer", "block")


def text_config(module: Any) -> Any:
    config = module.config
    return getattr(config, "text_config", None) or config


def along(root: Any, path: Path) -> list[Any]:
    """The modules from the root to the end of the path, without their wrappers."""
    modules = [bare_module(root)]
    for name in path:
        modules.append(bare_module(getattr(modules[-1], name)))
    return modules


def walk(root: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every module without its wrapper, once for each path that leads to it."""
    yield path, (root := bare_module(root))
    for name, child in children(root).items():
        yield from walk(child, (*path, name))


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, it repeats a module that has several names."""
    return {name: x for name, x in vars(module)["_modules"].items() if x is not None}


def find_layers(root: Any, name: str | None) -> Path:
    """The path to the nearest list of layers that belongs to the text model, or () for none."""
    text_type = text_config(root).model_type
    queue: list[tuple[Path, Any, str]] = [((), root, "")]
    for path, module, model_type in queue:
        model_type = getattr(getattr(module, "config", None), "model_type", model_type)
        for key, child in children(module).items():
            if not isinstance(child := bare_module(child), nn.ModuleList):
                queue.append(((*path, key), child, model_type))
            elif model_type == text_type and key in (LAYER_LISTS if name is None else (name,)):
                return *path, key
    return ()


def find_body(model: Any, layers: Path) -> Path:
    """The path to the first module on the way to the layers that has no head, or () for none."""
    depth = next((n for n, x in enumerate(along(model, layers)) if not _has_head(x)), 0)
    # What was an encoder and a decoder keeps a shell around the decoder, and calls that directly.
    return layers[: depth + (depth > 0 and layers[depth : depth + 1] == ("decoder",))]


def _has_head(module: Any) -> bool:
    return hasattr(module, "get_output_embeddings") and module.get_output_embeddings() is not None
