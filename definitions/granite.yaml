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
model_types: [granitemoe, granitemoeshared]
shared_input_verified_model_types: [granitemoe, granitemoeshared]
extends: llama
dynamic_expert_index: num_local_experts
remove: [mlp]
add:
  post_attention_layernorm: []
  block_sparse_moe:moe:
    router: router:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [granitemoe_swa]
shared_input_verified_model_types: [granitemoe_swa]
extends: granitemoe
add:
  self_attn: [sinks:!]
---
model_types: [granitemoehybrid]
shared_input_verified_model_types: [granitemoehybrid]
extends: granitemoe
remove: [self_attn]
add:
  input_layernorm: []
  mamba: [in_proj:0, out_proj:1, norm:!, dt_bias:!, A_log:!, D:!, conv1d:!]
  block_sparse_moe: []
  shared_mlp: [input_linear:0:gate:up, output_linear:1:down]
---
model_types: [granite_docling]
shared_input_verified_model_types: [granite_docling]
extends: llama
decoder_prefix: model.text_model.layers
outside: [model.vision_model:subtree]
---
model_types: [granite4_vision]
shared_input_verified_model_types: [granite4_vision]
extends: llama
decoder_prefix: model.language_model.layers
outside:
  [model.image_newline, model.vision_tower:subtree, model.layerwise_projectors:subtree,
   model.spatial_projectors:subtree]
