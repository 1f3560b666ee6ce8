# What tests add to a type's default config: fields that it leaves unset, and the switches that
# published checkpoints turn on.
gemma3_text: &gemma3 {num_hidden_layers: 4, sliding_window_pattern: 2}
gemma3: {text_config: *gemma3}
gemma4_text: &gemma4
  num_hidden_layers: 4
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
  num_kv_shared_layers: 2
  enable_moe_block: true
  num_experts: 8
  top_k_experts: 2
  moe_intermediate_size: 64
gemma4: {text_config: *gemma4, vision_config: {}, audio_config: {}}
qwen2_moe: {mlp_only_layers: [0]}
llama4_text: &llama4 {interleave_moe_layer_step: 2, no_rope_layer_interval: 2}
llama4: {text_config: *llama4}
deepseek_v3: {first_k_dense_replace: 1}
jamba: {attn_layer_period: 2, attn_layer_offset: 1, expert_layer_period: 2, expert_layer_offset: 1}
chameleon: {vocabulary_map: {<image>: 255}}
emu3: {vocabulary_map: {<image>: 255, <|extra_200|>: 254}}
cohere_compass_text: &compass
  rope_parameters: {full_attention: {rope_type: default, rope_theta: 10000.0}}
cohere_compass: {text_config: *compass}
dbrx: {attn_config: {rope_theta: 10000.0, clip_qkv: 8.0}}
deepseek_v2: {num_experts_per_tok: 2, first_k_dense_replace: 1}
deepseek_ocr2:
  text_config: {num_hidden_layers: 2, mlp_layer_types: [dense, sparse], num_experts_per_tok: 2}
diffusion_gemma:
  text_config: {num_hidden_layers: 2, num_experts: 4, top_k_experts: 2, moe_intermediate_size: 64}
dory: {num_hidden_layers: 12, n_input_layers: 4, n_recurrent_layers: 4, n_output_layers: 4}
dots1: {n_routed_experts: 4, n_shared_experts: 1, num_experts_per_tok: 2, first_k_dense_replace: 1}
gemma3n_text:
  num_hidden_layers: 4
  hidden_size: 128
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
  num_kv_shared_layers: 2
glm4v: &glm4v
  text_config: {rope_parameters: {rope_type: default, rope_theta: 10000.0, partial_rotary_factor: 0.5}}
glm46v: *glm4v
glmga: *glm4v
glm4v_moe: {text_config: {head_dim: 128}}
granite4_vision: {deepstack_layer_map: [[-1, 0]], downsample_rate: 4/8}
hrm_text: {num_hidden_layers: 2}
hunyuan_v1_dense: {head_dim: 64}
hunyuan_v1_moe: {head_dim: 64, num_experts: 4, moe_topk: 2}
hunyuan_vl:
  text_config:
    head_dim: 64
    rope_parameters: {rope_type: default, rope_theta: 10000.0, mrope_section: [8, 8, 8, 8]}
inkling_mm_model: {vision_config: {num_hidden_layers: 4, patch_size: 4}}
lfm2_moe: {num_hidden_layers: 2, num_dense_layers: 1, layer_types: [conv, full_attention]}
ministral: {head_dim: 64}
nemotron: {num_key_value_heads: 8}
qwen4_exp_text: &qwen4_exp
  indexer_n_heads: 2
  indexer_kv_heads: 1
  indexer_head_dim: 256
  indexer_budget: 16
  indexer_compress_ratio: 4
qwen4_exp: {text_config: *qwen4_exp}
reformer: {is_decoder: true}
step3p7: {text_config: {sliding_window: 512}}
xmod: {default_language: en_XX}
zamba: {num_hidden_layers: 6, attn_layer_period: 2, attn_layer_offset: 1}
zamba2: {num_hidden_layers: 3, layers_block_type: [linear_attention, hybrid, hybrid]}
