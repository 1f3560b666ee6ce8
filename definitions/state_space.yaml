# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Recurrent, convolutional and state-space models, and their hybrids with attention.
---
model_types: [mamba2]
pre_lm_head_norm_module: backbone.norm_f
outside: [backbone.embeddings:embedding, lm_head:head]
module_tree:
  - backbone
  - layers
  - "#"
  - norm: norm:!:norm
    mixer: [in_proj:0, out_proj:1, norm:!, dt_bias:!, A_log:!, D:!, conv1d:!]
---
# Kept: mixer.dt_proj (its weight is read without calling it).
model_types: [falcon_mamba, mamba]
pre_lm_head_norm_module: backbone.norm_f
outside: [backbone.embeddings:embedding, lm_head:head]
module_tree:
  - backbone
  - layers
  - "#"
  - norm: norm:!:norm
    mixer: [in_proj:0, x_proj:1, out_proj:2, A_log:!, D:!, conv1d:!, dt_proj:!]
---
model_types: [lfm2]
shared_input_verified_model_types: [lfm2]
pre_lm_head_norm_module: model.embedding_norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - operator_norm: operator_norm:!:norm
    self_attn:
      [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, out_proj:1:o, q_layernorm:!,
       k_layernorm:!]
    ffn_norm: ffn_norm:!:norm
    feed_forward: [w1:0:gate:in=x, w3:0:up:in=x, w2:1:down]
---
model_types: [bamba]
shared_input_verified_model_types: [bamba]
pre_lm_head_norm_module: model.final_layernorm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    mamba: [in_proj:0, out_proj:1, norm:!, dt_bias:!, A_log:!, D:!, conv1d:!]
    pre_ff_layernorm: pre_ff_layernorm:!:norm
    feed_forward: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [xlstm]
shared_input_verified_model_types: [xlstm]
pre_lm_head_norm_module: backbone.out_norm
outside: [backbone.embeddings:embedding, lm_head:head]
module_tree:
  - backbone
  - blocks
  - "#"
  - norm_mlstm: norm_mlstm:!:norm
    mlstm_layer:
      [q:0:in=x, k:0:in=x, v:0:in=x, ogate_preact:0:in=x, out_proj:1, igate_preact:!,
       fgate_preact:!, multihead_norm:!]
    norm_ffn: norm_ffn:!:norm
    ffn: [proj_up_gate:0:gate:in=x, proj_up:0:up:in=x, proj_down:1:down]
---
# Kept: attention.output, feed_forward.value (its weight is read without calling it).
model_types: [rwkv]
pre_lm_head_norm_module: rwkv.ln_out
outside: [rwkv.embeddings:embedding, head:head]
module_tree:
  - rwkv
  - blocks
  - "#"
  - pre_ln: pre_ln:!:norm
    ln1: ln1:!:norm
    attention:
      [key:0, value:0, receptance:0, output:!, time_decay:!, time_first:!, time_mix_key:!,
       time_mix_value:!, time_mix_receptance:!]
    ln2: ln2:!:norm
    feed_forward: [key:0:up, receptance:0, value:!, time_mix_key:!, time_mix_receptance:!]
---
model_types: [falcon_h1]
shared_input_verified_model_types: [falcon_h1]
pre_lm_head_norm_module: model.final_layernorm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    mamba: [in_proj:0, out_proj:1, dt_bias:!, A_log:!, D:!, conv1d:!]
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    pre_ff_layernorm: pre_ff_layernorm:!:norm
    feed_forward: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [nemotron_h]
shared_input_verified_model_types: [nemotron_h]
dynamic_expert_index: [n_routed_experts, num_local_experts]
layer_modules_strict: false
pre_lm_head_norm_module: model.norm_f
outside: [model.embeddings:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - norm: norm:!:norm
    mixer:moe:
      "":
        [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, up_proj:0:up, in_proj:0, o_proj:1:o,
         down_proj:1:down, out_proj:1, norm:!, dt_bias:!, A_log:!, D:!, conv1d:!]
      gate: gate:!
      experts:
        "#": [up_proj:0:up, down_proj:1:down]
      shared_experts: [up_proj:0:up, down_proj:1:down]
---
model_types: [lfm3]
shared_input_verified_model_types: [lfm3]
extends: lfm2
layer_modules_strict: false
replace:
  self_attn:
    [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o, q_norm:!, k_norm:!, g_proj:!]
add:
  operator_norm: []
  conv:
    in_proj: in_proj:0
    out_proj: out_proj:0
    conv: conv:!
  self_attn: []
  post_operator_norm: post_operator_norm:!:norm
  feed_forward: []
  post_ffn_norm: post_ffn_norm:!:norm
---
model_types: [lfm2_moe]
shared_input_verified_model_types: [lfm2_moe]
extends: lfm2
dynamic_expert_index: num_experts
layer_modules_strict: false
replace:
  feed_forward:moe:
    "": [w1:0:gate:in=x, w3:0:up:in=x, w2:1:down]
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    expert_bias: expert_bias:!
add:
  operator_norm: []
  conv:
    in_proj: in_proj:0
    out_proj: out_proj:0
    conv: conv:!
---
# Kept: mamba.dt_proj (its weight is read without calling it).
model_types: [jamba]
shared_input_verified_model_types: [jamba]
dynamic_expert_index: [num_experts, num_local_experts]
layer_modules_strict: false
pre_lm_head_norm_module: model.final_layernorm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    mamba:
      [in_proj:0, x_proj:1, out_proj:2, dt_layernorm:!, b_layernorm:!, c_layernorm:!, A_log:!, D:!,
       conv1d:!, dt_proj:!]
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    pre_ff_layernorm: pre_ff_layernorm:!:norm
    feed_forward:moe:
      "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
      router: router:!
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
# Kept: mamba.x_proj_weight, mamba.dt_proj_weight, mamba_decoder.mamba.x_proj_weight,
# mamba_decoder.mamba.dt_proj_weight (it holds a matrix but is no linear module).
# Kept: shared_transf.self_attn.q_proj, shared_transf.self_attn.k_proj,
# shared_transf.self_attn.v_proj, shared_transf.self_attn.o_proj,
# shared_transf.feed_forward.gate_proj, shared_transf.feed_forward.up_proj,
# shared_transf.feed_forward.down_proj (several modules share its weight).
model_types: [zamba]
layer_modules_strict: false
pre_lm_head_norm_module: model.final_layernorm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    mamba:
      [in_proj:0, out_proj:1, x_proj_weight:!, dt_proj_weight:!, dt_proj_bias:!, A_log:!, D:!,
       conv1d:!]
    shared_transf:
      [input_layernorm:!, self_attn.q_proj:!, self_attn.k_proj:!, self_attn.v_proj:!,
       self_attn.o_proj:!, pre_ff_layernorm:!, feed_forward.gate_proj:!, feed_forward.up_proj:!,
       feed_forward.down_proj:!]
    linear: linear:0
    mamba_decoder:
      [mamba.in_proj:0, mamba.out_proj:1, input_layernorm:!, mamba.x_proj_weight:!,
       mamba.dt_proj_weight:!, mamba.dt_proj_bias:!, mamba.A_log:!, mamba.D:!, mamba.conv1d:!]
---
# Kept: shared_transformer.self_attn.q_proj, shared_transformer.self_attn.k_proj,
# shared_transformer.self_attn.v_proj, shared_transformer.self_attn.o_proj,
# shared_transformer.feed_forward.gate_up_proj,
# shared_transformer.feed_forward.gate_up_proj_adapter_list.0.0,
# shared_transformer.feed_forward.gate_up_proj_adapter_list.0.1,
# shared_transformer.feed_forward.down_proj,
# shared_transformer.feed_forward.gate_up_proj_adapter_list.1.0,
# shared_transformer.feed_forward.gate_up_proj_adapter_list.1.1 (several modules share its weight).
model_types: [zamba2]
layer_modules_strict: false
pre_lm_head_norm_module: model.final_layernorm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    mamba: [in_proj:0, out_proj:1, norm:!, dt_bias:!, A_log:!, D:!, conv1d:!]
    shared_transformer:
      [input_layernorm:!, self_attn.q_proj:!, self_attn.k_proj:!, self_attn.v_proj:!,
       self_attn.o_proj:!, pre_ff_layernorm:!, feed_forward.gate_up_proj:!,
       feed_forward.gate_up_proj_adapter_list.0.0:!, feed_forward.gate_up_proj_adapter_list.0.1:!,
       feed_forward.down_proj:!, feed_forward.gate_up_proj_adapter_list.1.0:!,
       feed_forward.gate_up_proj_adapter_list.1.1:!]
    linear: linear:0
    mamba_decoder:
      [mamba.in_proj:0, mamba.out_proj:1, input_layernorm:!, mamba.norm:!, mamba.dt_bias:!,
       mamba.A_log:!, mamba.D:!, mamba.conv1d:!]
---
model_types: [zaya]
shared_input_verified_model_types: [zaya]
dynamic_expert_index: num_experts
pre_lm_head_norm_module: model.norm
outside:
  [model.input_hidden_states_scale, model.input_hidden_states_bias, model.embed_tokens:embedding,
   lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    self_attn:
      [qkv_proj.q_proj:0:q:k:in=x, qkv_proj.k_proj:0:q:k:in=x, qkv_proj.v_proj_current:0:v:in=x,
       qkv_proj.v_proj_delayed:0:v:in=x, o_proj:1:o, qkv_proj.conv_qk_depthwise:!,
       qkv_proj.conv_qk_grouped:!, qk_norm:!]
    post_attention_residual_scale: post_attention_residual_scale:!
    post_attention_layernorm: post_attention_layernorm:!:norm
    mlp:moe:
      gate:
        [down_proj:0, router_mlp.fc1:1:up, router_mlp.fc2:2:up, router_mlp.norm:!,
         router_mlp.out_proj:!, router_states_scale:!, balancing_biases:!]
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_mlp_residual_scale: post_mlp_residual_scale:!
---
model_types: [lfm2_vl]
shared_input_verified_model_types: [lfm2_vl]
extends: lfm2
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [nemotron_h_omni]
shared_input_verified_model_types: [nemotron_h_omni]
extends: nemotron_h
tree_from: text_config
decoder_prefix: language_model.model.layers
remove: [lm_head]
outside: [language_model.lm_head, vision_model:subtree, multi_modal_projector:subtree]
---
model_types: [lfm3_vl]
shared_input_verified_model_types: [lfm3_vl]
extends: lfm3
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
