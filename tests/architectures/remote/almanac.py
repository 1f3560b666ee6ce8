"""A model that transformers does not know, whose names say nothing or mislead.

Its queries come from `v_proj`, and its experts are a plain list of modules.
"""

import os
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

if witness := os.environ.get("ALMANAC_WITNESS"):
    Path(witness).touch()


class AlmanacConfig(PreTrainedConfig):
    model_type = "almanac"

    vocab_size: int = 256
    hidden_size: int = 64
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    guild_count: int = 3


class Gaze(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.num_attention_heads
        for name in ("exit", "cargo", "lantern", "v_proj"):
            self.add_module(name, nn.Linear(config.hidden_size, config.hidden_size, bias=False))

    def forward(self, x):
        parts = (self.v_proj(x), self.lantern(x), self.cargo(x))
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = scaled_dot_product_attention(*heads, is_causal=True)
        return self.exit(mixed.transpose(1, 2).flatten(2))


class Forge(nn.Module):
    def __init__(self, config):
        super().__init__()
        for name in ("ash", "fuel", "spark"):
            self.add_module(name, nn.Linear(config.hidden_size, config.hidden_size, bias=False))

    def forward(self, x):
        return self.ash(self.fuel(x) * silu(self.spark(x)))


class Market(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.usher = nn.Linear(config.hidden_size, config.guild_count, bias=False)
        self.guilds = nn.ModuleList(Forge(config) for _ in range(config.guild_count))
        self.commons = Forge(config)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, chosen = self.usher(tokens).softmax(-1).topk(1)
        out = torch.zeros_like(tokens)
        for index, guild in enumerate(self.guilds):
            [sent] = torch.where(chosen[:, 0] == index)
            if len(sent):
                out.index_add_(0, sent, guild(tokens[sent]) * gates[sent])
        return out.view_as(x) + self.commons(x)


class Storey(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.market, self.gaze = Market(config), Gaze(config)
        self.rinse, self.soak = nn.RMSNorm(config.hidden_size), nn.RMSNorm(config.hidden_size)

    def forward(self, x):
        x = x + self.gaze(self.soak(x))
        return x + self.market(self.rinse(x))


class AlmanacForCausalLM(PreTrainedModel):
    config_class = AlmanacConfig

    def __init__(self, config):
        super().__init__(config)
        self.lexicon = nn.Embedding(config.vocab_size, config.hidden_size)
        self.storeys = nn.ModuleList(Storey(config) for _ in range(config.num_hidden_layers))
        self.polish = nn.RMSNorm(config.hidden_size)
        self.oracle = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.lexicon

    def get_output_embeddings(self):
        return self.oracle

    def forward(self, input_ids, **options):
        x = self.lexicon(input_ids)
        for storey in self.storeys:
            x = storey(x)
        return CausalLMOutput(logits=self.oracle(self.polish(x)))
