# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Mixtures of experts with no larger family.
---
model_types: [minimax_m2]
shared_input_verified_model_types: [minimax_m2]
extends: mixtral
add:
  self_attn: [q_norm:!, k_norm:!]
  mlp: {e_score_correction_bias: e_score_correction_bias:!}
---
model_types: [mimo_v2_flash]
shared_input_verified_model_types: [mimo_v2_flash]
extends: qwen3_moe
dynamic_expert_index: [n_routed_experts, num_local_experts]
replace:
  self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o, sinks:!]
---
model_types: [solar_open]
shared_input_verified_model_types: [solar_open]
extends: llama
dynamic_expert_index: [n_routed_experts, num_local_experts]
replace:
  mlp:moe:
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [aria_text]
shared_input_verified_model_types: [aria_text]
extends: llama
dynamic_expert_index: moe_num_experts
replace:
  mlp:moe:
    router: router:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [mellum]
shared_input_verified_model_types: [mellum]
extends: qwen3_moe
---
model_types: [minimax]
shared_input_verified_model_types: [minimax]
extends: mixtral
layer_modules_strict: false
add:
  self_attn:
    [qkv_proj:0:in=y, output_gate:0:in=y, out_proj:1, norm:!, slope_rate:!, query_decay:!,
     key_decay:!, diagonal_decay:!]
---
model_types: [minicpm5_moe]
shared_input_verified_model_types: [minicpm5_moe]
extends: glm4_moe
replace:
  self_attn: [q_gate_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
---
model_types: [ernie4_5_moe]
shared_input_verified_model_types: [ernie4_5_moe]
extends: qwen2_moe
dynamic_expert_index: [moe_num_experts, num_experts]
replace:
  mlp:moe:
    "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    gate: [moe_statics:!, weight:!]
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [dots1]
shared_input_verified_model_types: [dots1]
extends: glm4_moe
---
model_types: [exaone_moe]
shared_input_verified_model_types: [exaone_moe]
extends: glm4_moe
dynamic_expert_index: num_experts
---
model_types: [param2moe, sarvam_moe]
shared_input_verified_model_types: [param2moe, sarvam_moe]
extends: glm4_moe
dynamic_expert_index: [n_routed_experts, num_local_experts, num_experts]
---
model_types: [flint]
shared_input_verified_model_types: [flint]
extends: qwen3_moe
dynamic_expert_index: num_experts
add:
  self_attn: [sinks:!]
  mlp:
    shared_expert: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
# By default g_proj has only one output for each head, so it is kept.
model_types: [laguna]
shared_input_verified_model_types: [laguna]
extends: qwen2_moe
replace:
  mlp:moe:
    "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
add:
  self_attn: [q_norm:!, k_norm:!, g_proj:!]
---
model_types: [minimax_m3_vl_text]
shared_input_verified_model_types: [minimax_m3_vl_text]
extends: qwen3_moe
replace:
  mlp:moe:
    "": [gate_up_proj:0:gate:up, down_proj:1:down]
    shared_experts: [gate_up_proj:0:gate:up, down_proj:1:down]
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
add:
  self_attn: [indexer.q_proj:!, indexer.q_norm:!, indexer.k_proj:!, indexer.k_norm:!]
---
model_types: [kolibri1]
shared_input_verified_model_types: [kolibri1]
extends: mixtral
replace:
  mlp:moe:
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
add:
  self_attn: [q_norm:!, k_norm:!]
  post_self_attn_layernorm: post_self_attn_layernorm:!:norm
  mlp: []
  post_mlp_layernorm: post_mlp_layernorm:!:norm
---
# Checkpoints store the four in_proj matrices as one tensor, so they are kept together.
model_types: [lara_mini]
shared_input_verified_model_types: [lara_mini]
extends: qwen3_5_text
dynamic_expert_index: num_experts
replace:
  linear_attn:
    [in_proj_qkv:!, in_proj_z:!, out_proj:0, in_proj_b:!, in_proj_a:!, norm:!, dt_bias:!, A_log:!,
     conv1d:!]
  mlp:moe:
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_expert: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [beam]
shared_input_verified_model_types: [beam]
extends: qwen3_moe
dynamic_expert_index: num_experts
add:
  self_attn: [gate_proj:0:in=x, gate_bias:!]
  post_attention_layernorm: []
  pre_feedforward_layernorm: pre_feedforward_layernorm:!:norm
  mlp: []
  post_feedforward_layernorm: post_feedforward_layernorm:!:norm
---
# The shared experts are stacked outside transformers' experts interface, and are kept.
model_types: [inkling_text]
shared_input_verified_model_types: [inkling_text]
extends: glm4_moe
replace:
  mlp:moe:
    "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down, global_scale:!]
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: shared_experts:!
add:
  self_attn: [r_proj:0:in=x, k_sconv.conv1d:!, v_sconv.conv1d:!, rel_logits_proj:!]
  attn_sconv: [conv1d:!]
  mlp: []
  mlp_sconv: [conv1d:!]
outside: [model.embed_tokens.embed_norm]
---
model_types: [kolibri1_1]
shared_input_verified_model_types: [kolibri1_1]
extends: glm4_moe
dynamic_expert_index: [num_local_experts, num_experts]
add:
  self_attn: []
  post_self_attn_layernorm: post_self_attn_layernorm:!:norm
  mlp: []
  post_mlp_layernorm: post_mlp_layernorm:!:norm
---
model_types: [afmoe]
shared_input_verified_model_types: [afmoe]
extends: qwen2_moe
replace:
  mlp:moe:
    "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    router: [gate:!]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    expert_bias: expert_bias:!
add:
  self_attn: [gate_proj:0:in=x, q_norm:!, k_norm:!]
  post_attention_layernorm: []
  pre_mlp_layernorm: pre_mlp_layernorm:!:norm
  mlp: []
  post_mlp_layernorm: post_mlp_layernorm:!:norm
---
model_types: [dots3_note_text]
shared_input_verified_model_types: [dots3_note_text]
extends: deepseek_v32
add:
  self_attn: [k_rope_only_layernorm:!, g_proj:!]
---
model_types: [ergo]
extends: gemma2
dynamic_expert_index: num_experts
layer_modules_strict: false
replace:
  self_attn: [qkv_proj:0:q:k:v, o_proj:1:o, q_norm:!, k_norm:!]
  mlp:moe:
    "": [up_proj:0:up, down_proj:1:down]
    gate: [linear:!, e_score_correction_bias:!]
    experts:
      "#": [up_proj:0:up, down_proj:1:down]
      post_expert_norm: post_expert_norm:!
    shared_experts: [up_proj:0:up, down_proj:1:down, norm:!]
add:
  post_attention_layernorm: []
  attention_residual_gate: attention_residual_gate:!
  post_feedforward_layernorm: []
  feedforward_residual_gate: feedforward_residual_gate:!
---
# q_proj serves both kinds of layer, and is convolved over tokens in the linear ones. So does
# g_proj, which is kept because in the others it has only one output for each head.
model_types: [bailing_hybrid]
shared_input_verified_model_types: [bailing_hybrid]
extends: glm4_moe
dynamic_expert_index: [num_experts, num_local_experts]
replace:
  self_attn:
    [q_proj:0:in=x, q_a_proj:0:q:in=x, kv_a_proj_with_mqa:0:k:v:in=x, k_proj:0:in=x, v_proj:0:in=x,
     forget_gate.f_proj:0:in=x, q_b_proj:1:q, kv_b_proj:1:k:v, o_proj:2:o, forget_gate.A_log:!,
     forget_gate.dt_bias:!, b_proj:!, q_a_layernorm:!, kv_a_layernorm:!, g_proj:!, o_norm:!,
     conv1d:!]
---
model_types: [inkling2_text]
shared_input_verified_model_types: [inkling2_text]
dynamic_expert_index: [n_routed_experts, num_local_experts]
pre_lm_head_norm_module: model.norm
outside:
  [model.embed_tokens:embedding, model.embed_tokens.embed_norm, model.final_input, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - attention_input: attention_input:!
    input_layernorm: input_layernorm:!:norm
    q_input_layernorm: q_input_layernorm:!:norm
    k_input_layernorm: k_input_layernorm:!:norm
    v_input_layernorm: v_input_layernorm:!:norm
    self_attn:
      [q_proj.linear:0:q:in=x, k_proj.linear:0:k, v_proj.linear:0:v,
       relative_position_bias.linear:0:in=x, o_proj.gate_proj:0:in=x, o_proj.linear:1:o,
       q_proj.norm:!, k_proj.sconv.conv1d:!, k_proj.sconv.weight_proj:!,
       k_proj.sconv.static_weight:!, v_proj.sconv.conv1d:!, v_proj.sconv.weight_proj:!,
       v_proj.sconv.static_weight:!, relative_position_bias.norm:!, relative_position_bias.proj:!,
       sink_proj:!]
    post_attention_convolution: [conv1d:!]
    mlp_input: mlp_input:!
    post_attention_layernorm: post_attention_layernorm:!:norm
    mlp:moe:
      gate: gate:!
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_mlp_convolution: [conv1d:!]
---
# The message gates run in float32, and not in the first pass of the loop, so they are kept.
model_types: [inkling2_loop_text]
shared_input_verified_model_types: [inkling2_loop_text]
extends: inkling2_text
add:
  q_message_gate: [down_proj:!, forget_gate_proj:!, message_gate_proj:!]
  k_message_gate: [down_proj:!, forget_gate_proj:!, message_gate_proj:!]
  v_message_gate: [down_proj:!, forget_gate_proj:!, message_gate_proj:!]
  mlp_message_gate: [down_proj:!, forget_gate_proj:!, message_gate_proj:!]
outside: [model.message_input]
