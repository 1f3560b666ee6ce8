# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# OLMo and Molmo.
---
model_types: [olmo2, olmo3]
shared_input_verified_model_types: [olmo2, olmo3]
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o, q_norm:!, k_norm:!]
    post_attention_layernorm: post_attention_layernorm:!:norm
    mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_feedforward_layernorm: post_feedforward_layernorm:!:norm
---
model_types: [olmo]
shared_input_verified_model_types: [olmo]
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [olmoe]
shared_input_verified_model_types: [olmoe]
extends: mixtral
dynamic_expert_index: [num_experts, num_local_experts]
add:
  self_attn: [q_norm:!, k_norm:!]
---
model_types: [flex_olmo]
shared_input_verified_model_types: [flex_olmo]
extends: olmo2
dynamic_expert_index: [num_experts, num_local_experts]
replace:
  mlp:moe:
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [olmo_hybrid]
shared_input_verified_model_types: [olmo_hybrid]
extends: qwen3_5_text
replace:
  linear_attn:
    [q_proj:0:in=x, k_proj:0:in=x, v_proj:0:in=x, g_proj:0:in=x, o_proj:1, b_proj:!, a_proj:!,
     o_norm:!, A_log:!, dt_bias:!, conv1d:!]
add:
  mlp: []
  post_feedforward_layernorm: post_feedforward_layernorm:!:norm
---
model_types: [molmo2]
shared_input_verified_model_types: [molmo2]
extends: qwen3
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [molmo3]
shared_input_verified_model_types: [molmo3]
extends: qwen3
decoder_prefix: model.language_model.layers
outside:
  [model.vision_tower:subtree, model.patch_position_embedding:subtree,
   model.multi_modal_projector:subtree, model.grounding_subpatch_proj:subtree,
   model.grounding_embed:subtree, model.grounding:subtree]
