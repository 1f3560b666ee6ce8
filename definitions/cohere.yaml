# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Cohere's Command and Aya.
---
model_types: [cohere, cohere2, cohere_compass_text]
shared_input_verified_model_types: [cohere, cohere2, cohere_compass_text]
extends: llama
remove: [post_attention_layernorm]
---
model_types: [cohere2_moe]
shared_input_verified_model_types: [cohere2_moe]
extends: mixtral
dynamic_expert_index: num_experts
remove: [post_attention_layernorm]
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
