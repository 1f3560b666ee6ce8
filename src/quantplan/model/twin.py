"""A tiny twin of a model: the real class with the same layers, small enough to run at once.

The config is shrunk by what its fields are called, not by model type. The size of an attention
head is left alone, because rotary tables, their sections and their factors all depend on it.
"""

import math
import re
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from quantplan.errors import QuantplanError
from quantplan.model.shell import build_model
from quantplan.model.sizes import HIDDEN, QUERY_HEADS, first_size

VOCABULARY = 256
HIDDEN_SIZE = 128
MOST_PARAMETERS = 200_000_000

HEADS = re.compile(r"(?!.*(ngram|mem)).*(_heads|n_head|heads_per_layer|query_groups)")
SHARED_HEADS = re.compile(r".*(key_value_heads|kv_heads|kv_n_heads|key_heads|query_groups)")
WIDTH = re.compile(
    r"(?!.*(head|rotary|rope)).*(hidden_size|intermediate|embedding_size|_dim$|_rank$|width$).*"
    r"|.*(latent|forward|output|input)_size|.*channels?|d_ff|dff|dim_ff|[nd]_inner"
)
LIMITS = {
    r".*(vocab_size|_vocab|num_embeddings).*": VOCABULARY,
    r".*(experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|shared_experts|o_groups)": 2,
    r".*(num_experts|local_experts|routed_experts|expert_num)": 4,
    r"n_group|topk_group|num_expert_group|(mamba_)?n_?groups": 1,
    r"(sliding|attention)_window(_size)?|window_size|local_attention|attention_chunk_size": 8,
    r"(mamba_)?chunk_size|.*(state_size|d_state)|heavily_compressed_attention|index_topk": 16,
    r"split_ngram_parts": 2,
    r".*feature_layer": 0,
    # Ranges of image and audio tokens, which must meet inside the vocabulary.
    r"codebook_size": 16,
    r"image_token_offset": 192,
    r"audio_token_offset": 208,
    r"max_position_embeddings|max_seq_len|n_positions|position_embedding_size": 2048,
}
TOWER_DEPTH = re.compile(r"depth|.*(num|n)_(\w+_)?(layers?|blocks)|(encoder_|decoder_)?layers")
TOKEN = re.compile(r".*_(id|ids|token_index)")
# The config class works these out again.
DERIVED = ("attention_hidden_size", "attention_head_dim", "mamba_headdim")


def build_twin(
    config: PreTrainedConfig, trust_remote_code: bool = False, seed: int = 0, multiple_of: int = 1
) -> nn.Module:
    """The twin in float32, with random weights."""
    return random_model(twin_config(config, multiple_of), trust_remote_code, seed)


def twin_config(config: PreTrainedConfig, multiple_of: int = 1) -> PreTrainedConfig:
    """A width that `multiple_of` divides in the model stays so, for blocks that cannot shrink."""
    fields = config.to_dict()
    fields.pop("quantization_config", None)
    text = config.get_text_config(decoder=True).to_dict()
    _shrink(fields, _hidden_sizes(text, multiple_of), {}, multiple_of, tower=False)
    twin = type(config).from_dict(fields)
    twin.name_or_path = config.name_or_path  # where remote code is found
    return twin


def random_model(
    config: PreTrainedConfig,
    trust_remote_code: bool = False,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """Norms and biases are random too, since ones and zeros would hide faults."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        shell = build_model(config, trust_remote_code=trust_remote_code)
        if sum(p.numel() for p in shell.parameters()) > MOST_PARAMETERS:
            name, largest = max(shell.named_parameters(), key=lambda item: item[1].numel())
            raise QuantplanError(
                f"The config of {config.model_type} did not shrink to a tiny twin: {name} is still "
                f"{list(largest.shape)}. Add the field that sets it to quantplan/model/twin.py."
            )
        torch.default_generator.manual_seed(seed)
        model = build_model(config, "cpu", dtype, trust_remote_code)
        for parameter in model.parameters():
            if not parameter.is_floating_point():
                continue
            # What peaks at exactly one is a norm or a table of sines, and is only disturbed.
            if parameter.ndim > 1 and not (parameter.numel() and parameter.max() == 1):
                parameter.normal_(std=0.05)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        for module in model.modules():
            _soften_attention(module)
    return model


def _soften_attention(module: Any) -> None:
    """Gemma 4 learns its attention's scale in a norm, where ones would let rounding pick tokens."""
    weight = getattr(getattr(module, "q_norm", None), "weight", None)
    if weight is not None and getattr(module, "scaling", None) == 1:
        weight *= len(weight) ** -0.5


def twin_tokens(windows: int = 2, length: int = 32) -> Tensor:
    """[windows, length] ordinary tokens: the twin's special ones are the highest."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, VOCABULARY * 3 // 4, (windows, length), generator=generator)


def _attention(fields: dict[str, Any], multiple: int) -> tuple[int, int]:
    """The twin's heads and hidden size."""
    heads, hidden = _least_attention(fields)
    old_hidden, old_heads = first_size(fields, HIDDEN), first_size(fields, QUERY_HEADS)
    if not old_hidden or not old_heads:
        return heads, hidden
    wider = _widened(hidden, old_hidden, multiple) // hidden
    size = fields.get("v_head_dim") or fields.get("head_dim") or 0
    if not size or (size * old_heads == old_hidden and size * heads == hidden):
        return heads * wider, hidden * wider
    return _widened(heads * size, old_heads * size, multiple) // size, hidden * wider


def _widened(width: int, old: int, multiple: int) -> int:
    return math.lcm(width, math.gcd(old, multiple))


def _least_attention(fields: dict[str, Any]) -> tuple[int, int]:
    """The fewest heads, and the hidden size, that keep a head as wide as it was."""
    hidden, heads = first_size(fields, HIDDEN), first_size(fields, QUERY_HEADS)
    if not hidden or not heads or hidden % heads:
        return 2, HIDDEN_SIZE
    size = hidden // heads
    if hidden <= HIDDEN_SIZE and hidden % 32 == 0:
        return heads, hidden
    rotary = any(re.search("rope|rotary|head_dim$", str(name)) for name in fields.keys() - DERIVED)
    if not rotary or "qk_rope_head_dim" in fields or fields.get("head_dim") not in (None, size):
        return 2, HIDDEN_SIZE
    heads = next(n for n in count(2, 2) if n * size >= HIDDEN_SIZE and n * size % 32 == 0)
    return heads, heads * size


def _hidden_sizes(fields: dict[str, Any], multiple: int) -> dict[int, int]:
    hidden = first_size(fields, HIDDEN)
    return {hidden: _attention(fields, multiple)[1]} if hidden else {}


def _shrink(
    fields: dict[str, Any],
    widths: dict[int, int],
    tokens: dict[int, int],
    multiple: int,
    tower: bool,
    parent: dict[str, Any] | None = None,
) -> None:
    """Shrink in place. `widths` and `tokens` map old to new, so that equal fields stay equal."""
    old = (parent or {}) | fields
    widths = _hidden_sizes(old, multiple) | widths
    small = partial(_small, old, _attention(old, multiple)[0], widths, tokens, multiple)
    for name in DERIVED:
        fields.pop(name, None)
    for name, value in fields.items():
        if not isinstance(name, str):
            continue
        if isinstance(value, dict):
            whole = "model_type" in value and first_size(value, HIDDEN + QUERY_HEADS)
            is_tower = "model_type" in value and not re.match(
                "text|llm|lang|decoder|attn|ffn", name
            )
            _shrink(value, widths, tokens, multiple, tower or is_tower, None if whole else old)
        elif isinstance(value, list):
            fields[name] = [small(name, item) for item in value]
        else:
            fields[name] = small(name, value)
    _fit_state_space(fields, old)
    _fit_query_scale(fields, old)
    if tower:
        _keep_one_layer(fields)


def _small(
    old: dict[str, Any],
    heads: int,
    widths: dict[int, int],
    tokens: dict[int, int],
    multiple: int,
    name: str,
    value: Any,
) -> Any:
    if type(value) is not int or value <= 0:
        return value
    if TOKEN.fullmatch(name) and value >= VOCABULARY:
        return tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
    if name == "max_position_embeddings" and old.get("rope_parameters"):
        return value  # it sizes no table, and the rotary factors are checked against it
    if name in QUERY_HEADS:
        return heads
    for pattern, limit in LIMITS.items():
        if re.fullmatch(pattern, name):
            return min(value, limit)
    one_for_each_key = HEADS.fullmatch(name) and value == old.get("num_key_value_heads")
    if SHARED_HEADS.fullmatch(name) or one_for_each_key:
        queries = old.get(name.replace("key_heads", "value_heads")) if "key_heads" in name else None
        grouped = value < (queries or first_size(old, QUERY_HEADS) or 0)
        return min(value, max(heads // 2, 1) if grouped else heads)
    if HEADS.fullmatch(name):
        return min(value, heads)
    if name in HIDDEN or (WIDTH.fullmatch(name) and name != "kv_channels"):
        return widths.get(value, _widened(min(value, 64), value, multiple))
    return value


def _fit_state_space(fields: dict[str, Any], old: dict[str, Any]) -> None:
    """A state-space mixer is `expand` times the hidden size wide, and its heads must fill it."""
    expand = fields.get("mamba_expand") or fields.get("expand")
    if not expand or "hidden_size" not in fields:
        return
    inner = expand * fields["hidden_size"]
    if old.get("mamba_d_ssm"):
        fields["mamba_d_ssm"] = inner
    for heads, size in (("mamba_n_heads", "mamba_d_head"), ("num_heads", "head_dim")):
        if heads in fields and size in fields:
            fields[size] = inner // fields[heads]


def _fit_query_scale(fields: dict[str, Any], old: dict[str, Any]) -> None:
    """The largest Gemmas scale queries by the hidden size over the heads, not by a head's size."""
    scalar = fields.get("query_pre_attn_scalar")
    if scalar and old["head_dim"] != scalar == old["hidden_size"] // old["num_attention_heads"]:
        fields["query_pre_attn_scalar"] = fields["hidden_size"] // fields["num_attention_heads"]


def _keep_one_layer(fields: dict[str, Any]) -> None:
    """A tower is never run on text; it only has to be there."""
    # Up to four may be stages, which other fields count as well.
    depths = {
        name: value
        for name, value in fields.items()
        if TOWER_DEPTH.fullmatch(str(name)) and type(value) is int and value > 4
    }
    for name, value in fields.items():
        if name in depths:
            fields[name] = 1
        elif isinstance(value, list) and len(value) in depths.values():
            fields[name] = value[:1]
    if "per_layer_config" in fields:
        fields["per_layer_config"] = None
