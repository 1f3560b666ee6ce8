# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
model_types: [llama, mistral, qwen2]
shared_input_verified_model_types: [llama, mistral, qwen2]
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    post_attention_layernorm: post_attention_layernorm:!:norm
    mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [qwen3]
shared_input_verified_model_types: [qwen3]
extends: llama
add:
  self_attn: [q_norm:!, k_norm:!]
