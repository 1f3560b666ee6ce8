# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Cohere's Command and Aya.
---
model_types: [cohere2, cohere_compass_text]
shared_input_verified_model_types: [cohere2, cohere_compass_text]
extends: llama
remove: [post_attention_layernorm]
---
model_types: [cohere]
shared_input_verified_model_types: [cohere]
extends: cohere2
add:
  self_attn: [q_norm:!, k_norm:!]
---
model_types: [cohere2_moe]
shared_input_verified_model_types: [cohere2_moe]
extends: glm4_moe
dynamic_expert_index: num_experts
remove: [post_attention_layernorm]
replace:
  self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
---
model_types: [aya_vision, cohere2_vision]
shared_input_verified_model_types: [aya_vision, cohere2_vision]
extends: cohere2
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [cohere_compass]
shared_input_verified_model_types: [cohere_compass]
extends: cohere_compass_text
decoder_prefix: model.language_model.layers
outside: [model.visual:subtree]
