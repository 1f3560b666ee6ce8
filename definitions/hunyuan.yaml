# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Hunyuan.
---
model_types: [hunyuan_v1_dense]
shared_input_verified_model_types: [hunyuan_v1_dense]
extends: llama
add:
  self_attn: [query_layernorm:!, key_layernorm:!]
---
model_types: [hunyuan_v1_moe]
shared_input_verified_model_types: [hunyuan_v1_moe]
extends: hunyuan_v1_dense
dynamic_expert_index: [num_experts, num_local_experts]
replace:
  mlp:moe:
    shared_mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    gate: [wg:!]
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [hy_v3]
shared_input_verified_model_types: [hy_v3]
extends: glm4_moe
dynamic_expert_index: [num_experts, num_local_experts]
add:
  mlp: {e_score_correction_bias: e_score_correction_bias:!}
---
model_types: [hy_v4]
shared_input_verified_model_types: [hy_v4]
dynamic_expert_index: [n_routed_experts, num_local_experts]
layer_modules_strict: false
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, model.hc_head, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - attn_hc: attn_hc:!
    input_layernorm: input_layernorm:!:norm
    self_attn:
      [q_a_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, gate_proj:0:in=x, q_b_proj:1:q,
       kv_b_proj:1:k:v, o_proj:2:o, q_a_layernorm:!, kv_a_layernorm:!, indexer.wq_b:!, indexer.wk:!,
       indexer.k_norm:!, indexer.weights_proj:!, sinks:!]
    ffn_hc: ffn_hc:!
    post_attention_layernorm: post_attention_layernorm:!:norm
    mlp:moe:
      "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
      gate: gate:!
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
      shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [hunyuan_vl]
shared_input_verified_model_types: [hunyuan_vl]
extends: hunyuan_v1_dense
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree]
---
model_types: [hy_v4_vl]
shared_input_verified_model_types: [hy_v4_vl]
extends: hy_v4
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree]
