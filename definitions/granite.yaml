# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Granite.
---
model_types: [granite]
shared_input_verified_model_types: [granite]
extends: llama
---
model_types: [granite_swa]
shared_input_verified_model_types: [granite_swa]
extends: llama
add:
  self_attn: [sinks:!]
---
model_types: [granitemoe]
shared_input_verified_model_types: [granitemoe]
dynamic_expert_index: num_local_experts
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    post_attention_layernorm: post_attention_layernorm:!:norm
    block_sparse_moe:moe:
      router: router:!
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [granitemoeshared]
shared_input_verified_model_types: [granitemoeshared]
extends: granitemoe
layer_modules_strict: false
add:
  block_sparse_moe: []
  shared_mlp: [input_linear:0:gate:up, output_linear:1:down]
---
model_types: [granitemoe_swa]
shared_input_verified_model_types: [granitemoe_swa]
extends: granitemoeshared
add:
  self_attn: [sinks:!]
---
model_types: [granitemoehybrid]
shared_input_verified_model_types: [granitemoehybrid]
extends: granitemoeshared
add:
  input_layernorm: []
  mamba: [in_proj:0, out_proj:1, norm:!, dt_bias:!, A_log:!, D:!, conv1d:!]
---
model_types: [granite_docling]
shared_input_verified_model_types: [granite_docling]
extends: llama
decoder_prefix: model.text_model.layers
outside: [model.vision_model:subtree, model.density_router:subtree]
---
model_types: [granite4_vision]
shared_input_verified_model_types: [granite4_vision]
extends: llama
decoder_prefix: model.language_model.layers
outside:
  [model.image_newline, model.vision_tower:subtree, model.layerwise_projectors:subtree,
   model.spatial_projectors:subtree]
