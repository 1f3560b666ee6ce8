"""Tiny real models, saved as checkpoints, with a tokenizer built on the spot."""

import copy
import functools
import re
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from quantplan.model.shell import build_model
from quantplan.model.twin import random_model, twin_config

TEXT_CONFIGS = ("text_config", "language_config", "decoder")
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
MOE = LLAMA | {"num_experts_per_tok": 2}
CONFIGS = {
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 8},
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "mixtral": MOE | {"num_local_experts": 8},
    "qwen3_moe": MOE | {"num_experts": 8, "moe_intermediate_size": 64},
    "granitemoe": MOE | {"num_local_experts": 8},
    "gpt2": {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 256, "bos_token_id": 0},
}


def tiny_model(model_type="llama", dtype=torch.float32, seed=0, variant=0, **overrides):
    """A random model whose norms and biases are random too, since ones and zeros hide faults."""
    config = tiny_config(model_type, variant, **overrides)
    if variant or model_type not in CONFIGS:
        return random_model(config, seed=seed, dtype=dtype)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.05))
    return model.eval()


def tiny_config(model_type, variant=0, **overrides):
    """Any type's twin, cut to the first layers that show every layout.

    `overrides` apply last, to the language model's part of the config.
    """
    if model_type in CONFIGS and not variant:
        return AutoConfig.for_model(model_type, **CONFIGS[model_type] | overrides)
    config = twin_config(full_config(model_type, variant))
    fields = config.to_dict()
    text = next((v for k, v in fields.items() if k in TEXT_CONFIGS and v), fields)
    if "num_hidden_layers" not in str(variants(model_type)[variant]):
        _keep_layers(text, *_layers_needed(config))
    text.update(overrides)
    return type(config).from_dict(fields)


def full_config(model_type, variant=0):
    """The type's default config, with what `tiny.yaml` adds to it."""
    return AutoConfig.for_model(model_type, **copy.deepcopy(variants(model_type)[variant]))


def variants(model_type):
    """Settings that between them show every module that the type can have."""
    settings = _settings().get(model_type, {})
    return settings if isinstance(settings, list) else [settings]


@functools.cache
def _settings():
    return yaml.load(Path(__file__).with_suffix(".yaml").read_text(), yaml.CSafeLoader)


def _layers_needed(config):
    """How many layers the decoder has, and after how many no new layout appears."""
    text = config.get_text_config(decoder=True)
    fields = text.to_dict()
    total = next((fields[name] for name in DEPTHS if fields.get(name)), 0)
    stacks = [m for m in build_model(config).modules() if isinstance(m, torch.nn.ModuleList)]
    columns = [
        [tuple(name for name, _ in layer.named_parameters()) for layer in stack]
        for stack in stacks
        if len(stack) == total
    ]
    kinds = (v for k, v in fields.items() if k.endswith("_types") and isinstance(v, list))
    columns += [column for column in kinds if len(column) == total]
    layouts = list(zip(*columns, strict=True))
    return total, max([2] + [layouts.index(layout) + 1 for layout in layouts])


def _keep_layers(fields, total, kept):
    if kept >= total:
        return
    for name, value in fields.items():
        if name in DEPTHS and value == total:
            fields[name] = kept
        elif name == "per_layer_config" and value:
            fields[name] = {layer: v for layer, v in value.items() if int(layer) < kept}
        elif isinstance(value, list) and len(value) == total and total > 3:
            fields[name] = value[:kept]
        elif isinstance(value, list) and re.search("layer|idxs", name):
            fields[name] = [layer for layer in value if type(layer) is not int or layer < kept]


def tiny_tokenizer():
    """One token to a byte, with two unused bytes given to <s> and </s>."""
    alphabet = [c for c in sorted(pre_tokenizers.ByteLevel.alphabet()) if c not in "þÿ"]
    vocabulary = {token: i for i, token in enumerate(["<s>", "</s>", *alphabet])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_checkpoint(folder, model_type="llama", **overrides):
    return save(tiny_model(model_type, **overrides), folder)


def tiny_tokens(windows=4, length=32, seed=0):
    return torch.randint(2, 200, (windows, length), generator=torch.Generator().manual_seed(seed))
