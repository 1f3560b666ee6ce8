"""A model's scaled rotary embedding, as transformers computes it."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

SHORT_CONTEXT = 16


def scaled_frequencies(
    config: PreTrainedConfig, kind: str, layer_type: str | None
) -> tuple[Tensor, float]:
    """The frequencies, float32 [rotated size / 2], and the factor on their sines and cosines."""
    return ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)


def shorten_original_context(config: PreTrainedConfig) -> None:
    """Make scaling show within a few tokens: it slows only waves that outlast that context."""
    every: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    for given in (every, *(value for value in every.values() if isinstance(value, dict))):
        # Loaders round the ends of YaRN's ramp, and so short a ramp would magnify that.
        if given.get("rope_type") in ("llama3", "yarn") and given.get("truncate", True):
            given["original_max_position_embeddings"] = SHORT_CONTEXT
