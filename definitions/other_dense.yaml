# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Dense decoders with no larger family.
---
model_types: [nanochat]
shared_input_verified_model_types: [nanochat]
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o]
    mlp: [fc1:0:up, fc2:1:down]
---
model_types: [jais2, nemotron]
shared_input_verified_model_types: [jais2, nemotron]
extends: llama
replace:
  mlp: [up_proj:0:up, down_proj:1:down]
---
model_types: [moshi]
shared_input_verified_model_types: [moshi]
extends: phi3
replace:
  self_attn:
    [q_proj.linear:0:q:in=x, k_proj.linear:0:k:in=x, v_proj.linear:0:v:in=x, o_proj.linear:1:o]
  mlp: [fc1:0:gate:up, fc2:1:down]
---
model_types: [ernie4_5, exaone]
shared_input_verified_model_types: [ernie4_5, exaone]
extends: llama
---
model_types: [apertus, apertus1p5_text]
shared_input_verified_model_types: [apertus, apertus1p5_text]
pre_lm_head_norm_module: model.norm
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - attention_layernorm: attention_layernorm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, o_proj:1:o, q_norm:!, k_norm:!]
    feedforward_layernorm: feedforward_layernorm:!:norm
    mlp: [up_proj:0:up, down_proj:1:down, act_fn:!]
---
model_types: [dory]
shared_input_verified_model_types: [dory]
outside: [model.embed_tokens:embedding, lm_head:head]
module_tree:
  - model
  - layers
  - "#"
  - self_attn:
      [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, gate_proj:0:in=x, o_proj:1:o, sqk:!,
       s_gate:!]
    mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down, suv_gate:!, suv_up:!]
    lambda_1: lambda_1:!
    lambda_2: lambda_2:!
---
model_types: [bitnet]
shared_input_verified_model_types: [bitnet]
extends: llama
add:
  self_attn: [attn_sub_norm:!]
  mlp: [ffn_sub_norm:!]
---
model_types: [exaone4]
shared_input_verified_model_types: [exaone4]
extends: olmo2
---
model_types: [diffllama]
shared_input_verified_model_types: [diffllama]
extends: llama
add:
  self_attn: [lambda_q1:!, lambda_k1:!, lambda_q2:!, lambda_k2:!]
---
model_types: [hyperclovax]
shared_input_verified_model_types: [hyperclovax]
extends: llama
add:
  self_attn: []
  post_norm1: post_norm1:!:norm
  mlp: []
  post_norm2: post_norm2:!:norm
---
model_types: [hrm_text]
shared_input_verified_model_types: [hrm_text]
outside: [model.z_L_init, model.embed_tokens:embedding, lm_head:head]
module_tree:
  - - model
    - L_module
    - layers
    - "#"
    - self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, gate_proj:0:in=x, o_proj:1:o]
      mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
  - - model
    - H_module
    - layers
    - "#"
    - self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, gate_proj:0:in=x, o_proj:1:o]
      mlp: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
---
# The values also set the attention mask, so they do more than the role v says.
model_types: [doge]
shared_input_verified_model_types: [doge]
extends: llama
replace:
  self_attn:
    [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:in=x, o_proj:1:o, q_norm:!, k_norm:!, dt_proj:!,
     A:!]
add:
  mlp: [router_gate:!, down_embed:!, up_embed:!]
  input_residual: input_residual:!
  post_attention_residual: post_attention_residual:!
