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
extends: mamba2
replace:
  mixer: [in_proj:0, x_proj:1, out_proj:2, A_log:!, D:!, conv1d:!, dt_proj:!]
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
# Two projections are kept, because the model rescales their weights in place when it first runs.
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
    feed_forward: [key:0, receptance:0, value:!, time_mix_key:!, time_mix_receptance:!]
---
model_types: [lfm2]
shared_input_verified_model_types: [lfm2]
layer_modules_strict: false
pre_lm_head_norm_module: model.embedding_norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - operator_norm: operator_norm:!:norm
    conv:
      in_proj: in_proj:0
      out_proj: out_proj:0
      conv: conv:!
    self_attn:
      [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, out_proj:1:o, q_layernorm:!,
       k_layernorm:!]
    ffn_norm: ffn_norm:!:norm
    feed_forward: [w1:0:gate:in=x, w3:0:up:in=x, w2:1:down]
---
model_types: [bamba]
shared_input_verified_model_types: [bamba]
layer_modules_strict: false
pre_lm_head_norm_module: model.final_layernorm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    mamba: [in_proj:0, out_proj:1, norm:!, dt_bias:!, A_log:!, D:!, conv1d:!]
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    pre_ff_layernorm: pre_ff_layernorm:!:norm
    feed_forward: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
model_types: [falcon_h1]
shared_input_verified_model_types: [falcon_h1]
extends: bamba
layer_modules_strict: true
---
model_types: [lfm3]
shared_input_verified_model_types: [lfm3]
extends: lfm2
replace:
  self_attn:
    [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o, q_norm:!, k_norm:!, g_proj:!]
add:
  self_attn: []
  post_operator_norm: post_operator_norm:!:norm
  feed_forward: []
  post_ffn_norm: post_ffn_norm:!:norm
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
      fc1_latent_proj: fc1_latent_proj:0
      experts:
        "#": [up_proj:0:up, down_proj:1:down]
      fc2_latent_proj: fc2_latent_proj:0
      shared_experts: [up_proj:0:up, down_proj:1:down]
---
model_types: [lfm2_moe]
shared_input_verified_model_types: [lfm2_moe]
extends: lfm2
dynamic_expert_index: num_experts
replace:
  feed_forward:moe:
    "": [w1:0:gate:in=x, w3:0:up:in=x, w2:1:down]
    gate: gate:!
    experts:
      "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    expert_bias: expert_bias:!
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
# The attention block that several layers share is kept, since one stored matrix has many inputs.
# Mamba's x_proj and dt_proj are bare parameters here, and are kept too.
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
# The router is a small MLP, and is kept whole. Queries and keys are mixed with each other, so
# attention has no role tags.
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
      [qkv_proj.q_proj:0:in=x, qkv_proj.k_proj:0:in=x, qkv_proj.v_proj_current:0:in=x,
       qkv_proj.v_proj_delayed:0, o_proj:1, qkv_proj.conv_qk_depthwise:!,
       qkv_proj.conv_qk_grouped:!, qk_norm:!]
    post_attention_residual_scale: post_attention_residual_scale:!
    post_attention_layernorm: post_attention_layernorm:!:norm
    mlp:moe:
      gate:
        [down_proj:!, router_mlp.fc1:!, router_mlp.fc2:!, router_mlp.norm:!, router_mlp.out_proj:!,
         router_states_scale:!, balancing_biases:!]
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    post_mlp_residual_scale: post_mlp_residual_scale:!
---
# The attention block that several layers share is kept, since one stored matrix has many inputs.
# Here "#" numbers its adapters, one for each layer that uses the block.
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
      input_layernorm: input_layernorm:!
      self_attn:
        "": [q_proj:!, k_proj:!, v_proj:!, o_proj:!]
        linear_q_adapter_list:
          "#": ["0:!", "1:!"]
        linear_k_adapter_list:
          "#": ["0:!", "1:!"]
        linear_v_adapter_list:
          "#": ["0:!", "1:!"]
      pre_ff_layernorm: pre_ff_layernorm:!
      feed_forward:
        "": [gate_up_proj:!, down_proj:!]
        gate_up_proj_adapter_list:
          "#": ["0:!", "1:!"]
    linear: linear:0
    mamba_decoder:
      [mamba.in_proj:0, mamba.out_proj:1, input_layernorm:!, mamba.norm:!, mamba.dt_bias:!,
       mamba.A_log:!, mamba.D:!, mamba.conv1d:!]
---
model_types: [lfm2_vl]
shared_input_verified_model_types: [lfm2_vl]
extends: lfm2
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [lfm3_vl]
shared_input_verified_model_types: [lfm3_vl]
extends: lfm3
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [nemotron_h_omni]
shared_input_verified_model_types: [nemotron_h_omni]
extends: nemotron_h
tree_from: text_config
decoder_prefix: language_model.model.layers
outside:
  [language_model.lm_head:head, vision_model:subtree, vision_final_layernorm,
   multi_modal_projector:subtree, audio_tower:subtree, embed_audio:subtree]
