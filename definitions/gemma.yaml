# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Gemma and its relatives.
---
model_types: [gemma2]
shared_input_verified_model_types: [gemma2]
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    post_attention_layernorm: post_attention_layernorm:!:norm
    pre_feedforward_layernorm: pre_feedforward_layernorm:!:norm
    mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_feedforward_layernorm: post_feedforward_layernorm:!:norm
---
model_types: [gemma3_text]
shared_input_verified_model_types: [gemma3_text]
extends: gemma2
add:
  self_attn: [q_norm:!, k_norm:!]
---
model_types: [gemma]
shared_input_verified_model_types: [gemma]
extends: llama
---
model_types: [vaultgemma]
shared_input_verified_model_types: [vaultgemma]
extends: gemma2
remove: [post_attention_layernorm, post_feedforward_layernorm]
---
model_types: [recurrent_gemma]
shared_input_verified_model_types: [recurrent_gemma]
layer_modules_strict: false
pre_lm_head_norm_module: model.final_norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - temporal_pre_norm: temporal_pre_norm:!:norm
    temporal_block:
      [q_proj:0:q:in=y, k_proj:0:k:in=y, v_proj:0:v:in=y, linear_y:0:in=x, linear_x:0:in=x,
       o_proj:1:o, linear_out:1, conv_1d:!, rg_lru:!]
    channel_pre_norm: channel_pre_norm:!:norm
    mlp_block: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [gemma4_unified_text]
shared_input_verified_model_types: [gemma4_unified_text]
extends: gemma3_text
layer_modules_strict: false
add:
  post_feedforward_layernorm: []
  layer_scalar: layer_scalar:!
---
model_types: [gemma3n_text]
shared_input_verified_model_types: [gemma3n_text]
layer_modules_strict: false
pre_lm_head_norm_module: model.norm
outside:
  [model.embed_tokens:embedding, model.embed_tokens_per_layer, model.per_layer_model_projection,
   model.per_layer_projection_norm, model.altup_projections:subtree,
   model.altup_unembed_projections:subtree, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - altup:
      [router_norm:!, modality_router:!, prediction_coefs:!, correction_coefs:!,
       correct_output_scale:!]
    input_layernorm: input_layernorm:!:norm
    laurel: [linear_left:0, linear_right:1, post_laurel_norm:!]
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o, q_norm:!, k_norm:!]
    post_attention_layernorm: post_attention_layernorm:!:norm
    pre_feedforward_layernorm: pre_feedforward_layernorm:!:norm
    mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_feedforward_layernorm: post_feedforward_layernorm:!:norm
    per_layer_input_gate: per_layer_input_gate:0
    per_layer_projection: per_layer_projection:0
    post_per_layer_input_norm: post_per_layer_input_norm:!:norm
---
model_types: [gemma4_text]
shared_input_verified_model_types: [gemma4_text]
dynamic_expert_index: num_experts
layer_modules_strict: false
pre_lm_head_norm_module: model.norm
outside:
  [model.embed_tokens:embedding, model.embed_tokens_per_layer, model.per_layer_model_projection,
   model.per_layer_projection_norm, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o, q_norm:!, k_norm:!]
    post_attention_layernorm: post_attention_layernorm:!:norm
    pre_feedforward_layernorm: pre_feedforward_layernorm:!:norm
    mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_feedforward_layernorm_1: post_feedforward_layernorm_1:!:norm
    router: [proj:!, scale:!, per_expert_scale:!]
    pre_feedforward_layernorm_2: pre_feedforward_layernorm_2:!:norm
    experts:moe:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_feedforward_layernorm_2: post_feedforward_layernorm_2:!:norm
    post_feedforward_layernorm: post_feedforward_layernorm:!:norm
    per_layer_input_gate: per_layer_input_gate:0
    per_layer_projection: per_layer_projection:0
    post_per_layer_input_norm: post_per_layer_input_norm:!:norm
    layer_scalar: layer_scalar:!
---
model_types: [paligemma]
shared_input_verified_model_types: [paligemma]
extends: gemma
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [gemma3]
shared_input_verified_model_types: [gemma3]
extends: gemma3_text
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [gemma4_unified]
shared_input_verified_model_types: [gemma4_unified]
extends: gemma4_unified_text
decoder_prefix: model.language_model.layers
outside: [model.embed_vision:subtree, model.embed_audio:subtree]
---
model_types: [gemma4]
shared_input_verified_model_types: [gemma4]
extends: gemma4_text
decoder_prefix: model.language_model.layers
outside:
  [model.vision_tower:subtree, model.audio_tower:subtree, model.embed_vision:subtree,
   model.embed_audio:subtree]
---
# The encoder and the decoder share every weight and denoise a canvas, so nothing is quantized.
model_types: [diffusion_gemma]
shared_input_verified_model_types: [diffusion_gemma]
dynamic_expert_index: num_experts
pre_lm_head_norm_module: model.decoder.norm
outside:
  [model.encoder.language_model.embed_tokens:embedding, model.encoder.language_model.norm,
   model.encoder.vision_tower:subtree, model.encoder.embed_vision:subtree,
   model.decoder.embed_tokens, model.decoder.self_conditioning.pre_norm,
   model.decoder.self_conditioning.gate_proj, model.decoder.self_conditioning.up_proj,
   model.decoder.self_conditioning.down_proj, lm_head:head]
module_tree:
  - - model
    - encoder
    - language_model
    - layers
    - "#"
    - input_layernorm: input_layernorm:!:norm
      self_attn: [q_proj:!, q_norm:!, k_proj:!, v_proj:!, k_norm:!, o_proj:!]
      post_attention_layernorm: post_attention_layernorm:!:norm
      pre_feedforward_layernorm: pre_feedforward_layernorm:!:norm
      mlp: [gate_proj:!, up_proj:!, down_proj:!]
      post_feedforward_layernorm_1: post_feedforward_layernorm_1:!:norm
      pre_feedforward_layernorm_2: pre_feedforward_layernorm_2:!:norm
      router: [proj:!, scale:!, per_expert_scale:!]
      experts:moe:
        "#": [gate_proj:!, up_proj:!, down_proj:!]
      post_feedforward_layernorm_2: post_feedforward_layernorm_2:!:norm
      post_feedforward_layernorm: post_feedforward_layernorm:!:norm
      layer_scalar: layer_scalar:!
  - - model
    - decoder
    - layers
    - "#"
    - input_layernorm: input_layernorm:!:norm
      self_attn: [q_proj:!, q_norm:!, k_proj:!, v_proj:!, k_norm:!, o_proj:!]
      post_attention_layernorm: post_attention_layernorm:!:norm
      pre_feedforward_layernorm: pre_feedforward_layernorm:!:norm
      mlp: [gate_proj:!, up_proj:!, down_proj:!]
      post_feedforward_layernorm_1: post_feedforward_layernorm_1:!:norm
      pre_feedforward_layernorm_2: pre_feedforward_layernorm_2:!:norm
      router: [proj:!, scale:!, per_expert_scale:!]
      experts:moe:
        "#": [gate_proj:!, up_proj:!, down_proj:!]
      post_feedforward_layernorm_2: post_feedforward_layernorm_2:!:norm
      post_feedforward_layernorm: post_feedforward_layernorm:!:norm
      layer_scalar: layer_scalar:!
---
# Not checked against a real model, whose vision tower needs timm. The decoder is gemma3n_text.
model_types: [gemma3n]
extends: gemma3n_text
decoder_prefix: model.language_model.layers
outside:
  [model.vision_tower:subtree, model.audio_tower:subtree, model.embed_vision:subtree,
   model.embed_audio:subtree]
