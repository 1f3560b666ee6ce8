"""A large model cut to one layer of each layout, with its config and its files left as they are.

The worker that runs the stock loader reads this file by its path, in an environment that may lack
quantplan. So it imports nothing of quantplan's.
"""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import transformers
from safetensors import safe_open
from torch import nn


def repeated_layers(streamed: Any, prefixes: Sequence[str]) -> list[str]:
    """The decoder layers of a `StreamedModel` that are built and stored like an earlier one."""
    stored = streamed.stored().items()
    shapes = {module: frozenset((s.dtype, s.shape) for s in held) for module, held in stored}
    first: dict[tuple[Any, ...], str] = {}
    layers = streamed.layers(prefixes)
    for layer in layers:
        modules = streamed.model.get_submodule(layer).named_modules(prefix=layer)
        layout = tuple((type(m), _switches(m), shapes.get(name)) for name, m in modules)
        first.setdefault(layout, layer)
    return [layer for layer in layers if layer not in first.values()]


def _switches(module: nn.Module) -> tuple[Any, ...]:
    """They tell apart, say, the layer that keeps its keys and values for later layers."""
    return tuple((name, v) for name, v in vars(module).items() if isinstance(v, bool | str))


def bypass(model: nn.Module, names: Sequence[str]) -> None:
    """Empty these layers. Each hands on what the last whole layer returned, whatever its form."""
    last: dict[str, Any] = {}
    for parent in {name.rpartition(".")[0] for name in names}:
        for layer in model.get_submodule(parent).children():
            layer.register_forward_hook(lambda module, args, output: last.update(output=output))
    for layer in map(model.get_submodule, names):
        for held in (layer._modules, layer._parameters, layer._buffers):
            held.clear()
        vars(layer).update(forward=lambda *args, **kwargs: last["output"], _is_hf_initialized=True)


def load_without(model_class: Any, names: Sequence[str], folder: str, **options: Any) -> Any:
    """`from_pretrained`, with nothing for the stock loader to load into these layers."""

    def build(self: Any, config: Any, **options: Any) -> None:
        model_class.__init__(self, config, **options)
        bypass(self, names)

    # transformers finds a model's conversion rules by these two names.
    namespace = {"__init__": build, "__module__": model_class.__module__}
    cut: Any = type(model_class.__name__, (model_class,), namespace)
    with patch.object(transformers.modeling_utils, "safe_open", _open_unmapped):
        return cut.from_pretrained(folder, **options)


def _open_unmapped(*args: Any, **options: Any) -> Any:
    """As the loader opens a shard on Windows. A map of every shard counts against `ulimit -d`."""
    return safe_open(*args, **options | {"backend": "pread"})
