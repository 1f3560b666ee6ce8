"""Tiny real models, saved as checkpoints, with a tokenizer built on the spot."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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


def tiny_model(model_type="llama", dtype=torch.float32, seed=0, **overrides):
    """A random model whose norms and biases are random too, since ones and zeros hide faults."""
    config = AutoConfig.for_model(model_type, **CONFIGS[model_type] | overrides)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.05))
    return model.eval()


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
