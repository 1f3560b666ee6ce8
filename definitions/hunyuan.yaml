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
extends: qwen3
dynamic_expert_index: [num_experts, num_local_experts]
layer_modules_strict: false
replace:
  mlp:moe:
    "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    e_score_correction_bias: e_score_correction_bias:!
---
model_types: [hy_v4]
shared_input_verified_model_types: [hy_v4]
extends: deepseek_v3
add:
  attn_hc: attn_hc:!
  self_attn:
    [gate_proj:0:in=x, indexer.wq_b:!, indexer.wk:!, indexer.k_norm:!, indexer.weights_proj:!,
     sinks:!]
  ffn_hc: ffn_hc:!
outside: [model.hc_head]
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
