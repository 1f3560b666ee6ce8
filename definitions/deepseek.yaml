# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# DeepSeek, and others with its factorized attention.
---
model_types: [deepseek_v3]
shared_input_verified_model_types: [deepseek_v3]
extends: glm4_moe
replace:
  self_attn:
    [q_a_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, q_b_proj:1:q, kv_b_proj:1:k:v, o_proj:2:o,
     q_a_layernorm:!, kv_a_layernorm:!]
---
model_types: [minicpm3, youtu]
shared_input_verified_model_types: [minicpm3, youtu]
extends: llama
replace:
  self_attn:
    [q_a_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, q_b_proj:1:q, kv_b_proj:1:k:v, o_proj:2:o,
     q_a_layernorm:!, kv_a_layernorm:!]
---
model_types: [sarvam_mla]
shared_input_verified_model_types: [sarvam_mla]
extends: glm4_moe
dynamic_expert_index: [n_routed_experts, num_local_experts, num_experts]
replace:
  self_attn:
    [q_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, kv_b_proj:1:k:v, o_proj:2:o, kv_a_layernorm:!]
---
model_types: [deepseek_v2]
shared_input_verified_model_types: [deepseek_v2]
extends: deepseek_v3
dynamic_expert_index: [n_routed_experts, num_experts]
---
model_types: [axk1]
shared_input_verified_model_types: [axk1]
extends: deepseek_v3
replace:
  mlp:moe:
    "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_mlp_layernorm: post_mlp_layernorm:!
---
model_types: [deepseek_v32]
shared_input_verified_model_types: [deepseek_v32]
extends: deepseek_v3
add:
  self_attn: [indexer.wq_b:!, indexer.wk:!, indexer.k_norm:!, indexer.weights_proj:!]
---
# Kept: input_layernorm.mlp.fc2, post_attention_layernorm.mlp.fc2 (its input width is no multiple of
# 32).
model_types: [axk2]
shared_input_verified_model_types: [axk2]
extends: glm4_moe
replace:
  input_layernorm: [norm:!, mlp.fc1:!, mlp.fc2:!]
  self_attn:
    [q_a_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, q_gate_proj:1:q, kv_b_proj:1:k:v, o_proj:2:o,
     q_a_layernorm:!, kv_a_layernorm:!, indexer.wq_b:!, indexer.wk:!, indexer.k_norm:!,
     indexer.weights_proj:!]
  post_attention_layernorm: [post_attention_layernorm:!, norm:!, mlp.fc1:!, mlp.fc2:!]
---
model_types: [kimi_linear]
shared_input_verified_model_types: [kimi_linear]
extends: glm4_moe
dynamic_expert_index: [num_experts, num_local_experts]
replace:
  self_attn:
    [q_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v, k_proj:0:in=x, v_proj:0:in=x,
     forget_gate.f_a_proj:0:in=x, g_a_proj:0:in=x, kv_b_proj:1:k:v, forget_gate.f_b_proj:1,
     g_b_proj:1, o_proj:2:o, forget_gate.dt_bias:!, forget_gate.A_log:!, b_proj:!, o_norm:!,
     kv_a_layernorm:!, conv1d:!]
---
# Kept: mlp.router.classifier (its weight is read without calling it).
model_types: [longcat_flash]
shared_input_verified_model_types: [longcat_flash]
dynamic_expert_index: [n_routed_experts, num_local_experts]
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm.0: "0:!:norm"
    self_attn.0:
      [q_a_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, q_b_proj:1:q, kv_b_proj:1:k:v, o_proj:2:o,
       q_a_layernorm:!, kv_a_layernorm:!]
    post_attention_layernorm.0: "0:!:norm"
    mlp:moe:
      router: [e_score_correction_bias:!, classifier:!]
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    mlps.0: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    input_layernorm.1: "1:!:norm"
    self_attn.1:
      [q_a_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, q_b_proj:1:q, kv_b_proj:1:k:v, o_proj:2:o,
       q_a_layernorm:!, kv_a_layernorm:!]
    post_attention_layernorm.1: "1:!:norm"
    mlps.1: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [deepseek_v4]
shared_input_verified_model_types: [deepseek_v4]
dynamic_expert_index: [n_routed_experts, num_local_experts]
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, model.hc_head, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - attn_hc: attn_hc:!
    input_layernorm: input_layernorm:!:norm
    self_attn:
      [q_a_proj:0:q:in=x, kv_proj:0:k:v:in=x, compressor.kv_proj:0:in=x,
       compressor.gate_proj:0:in=x, q_b_proj:1:q, o_a_proj:2:o, o_b_proj:3:o, q_a_norm:!, kv_norm:!,
       compressor.kv_norm:!, compressor.indexer.kv_proj:!, compressor.indexer.gate_proj:!,
       compressor.indexer.kv_norm:!, compressor.indexer.q_b_proj:!,
       compressor.indexer.scorer.weights_proj:!, compressor.position_bias:!,
       compressor.indexer.position_bias:!, sinks:!]
    ffn_hc: ffn_hc:!
    post_attention_layernorm: post_attention_layernorm:!:norm
    mlp:moe:
      gate: gate:!
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
      shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [deepseek_vl]
shared_input_verified_model_types: [deepseek_vl]
extends: llama
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_model:subtree, model.aligner:subtree]
---
model_types: [deepseek_vl_hybrid]
shared_input_verified_model_types: [deepseek_vl_hybrid]
extends: llama
tree_from: text_config
decoder_prefix: model.language_model.layers
outside:
  [model.high_res_vision_alpha, model.high_res_vision_model:subtree,
   model.high_res_vision_neck:subtree, model.high_res_vision_proj:subtree,
   model.vision_model:subtree, model.aligner:subtree]
---
model_types: [janus]
shared_input_verified_model_types: [janus]
extends: llama
tree_from: text_config
decoder_prefix: model.language_model.layers
outside:
  [model.vision_model:subtree, model.aligner:subtree, model.vqmodel:subtree,
   model.generation_embeddings, model.generation_aligner:subtree, model.generation_head:subtree]
---
model_types: [deepseek_ocr2]
shared_input_verified_model_types: [deepseek_ocr2]
extends: glm4_moe
decoder_prefix: model.language_model.layers
dynamic_expert_index: [n_routed_experts, num_experts]
outside: [model.view_separator, model.vision_tower:subtree, model.multi_modal_projector]
---
model_types: [unlimited_ocr]
shared_input_verified_model_types: [unlimited_ocr]
extends: glm4_moe
decoder_prefix: model.language_model.layers
dynamic_expert_index: [n_routed_experts, num_experts]
outside:
  [model.view_separator, model.image_newline, model.vision_tower:subtree,
   model.multi_modal_projector]
---
model_types: [kimi_k25]
shared_input_verified_model_types: [kimi_k25]
extends: deepseek_v3
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.mm_projector:subtree]
