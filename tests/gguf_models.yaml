# A tiny model of every type that has a gguf entry. Sizes that may differ do, and no number is
# llama.cpp's default, so that a missing or mistaken key shows in the logits.

llama: &llama
  vocab_size: 256
  num_hidden_layers: 2
  hidden_size: 128
  intermediate_size: 96
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 48
  max_position_embeddings: 1024
  rms_norm_eps: 1.0e-3
  rope_parameters: &rope {rope_type: default, rope_theta: 300.0}
  bos_token_id: 0
  eos_token_id: 1
  pad_token_id: 0
llama, tied with biases:
  {<<: *llama, tie_word_embeddings: true, attention_bias: true, mlp_bias: true}
llama, linear: {<<: *llama, rope_parameters: &linear {<<: *rope, rope_type: linear, factor: 4.0}}
llama, llama3:
  <<: *llama
  rope_parameters:
    {<<: *rope, rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
     original_max_position_embeddings: 32}
llama, yarn:
  <<: *llama
  rope_parameters:
    {<<: &yarn {<<: *rope, rope_type: yarn, factor: 16.0, original_max_position_embeddings: 64},
     attention_factor: 1.5}
llama, longrope:
  <<: *llama
  head_dim: 16
  rope_parameters: &longrope
    <<: *rope
    rope_type: longrope
    factor: 128.0
    original_max_position_embeddings: 8
    long_factor: [1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]
    short_factor: [1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.8, 1.9]
mistral: {<<: *llama, sliding_window: 512}
mixtral: &mixtral {<<: *llama, num_local_experts: 4, num_experts_per_tok: 2}
ministral3: &ministral3
  <<: *llama
  rope_parameters:
    {<<: *yarn, factor: 128.0, original_max_position_embeddings: 8, mscale: 1.0,
     mscale_all_dim: 1.0, llama_4_scaling_beta: 0.3}
mistral3:
  text_config: {<<: *ministral3, model_type: ministral3}
  vision_config: &tower
    {num_hidden_layers: 1, hidden_size: 32, intermediate_size: 32, num_attention_heads: 2}
smollm3: {<<: *llama, num_hidden_layers: 4, rope_parameters: *yarn}
seed_oss: *llama

qwen2: &qwen2 {<<: *llama, head_dim: 32, rope_parameters: *yarn}
qwen3: &qwen3 {<<: *llama, tie_word_embeddings: true, rope_parameters: *yarn}
qwen2_moe:
  <<: [*qwen2, &experts {num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 64}]
  shared_expert_intermediate_size: 160
qwen3_moe: {<<: [*qwen3, *experts], norm_topk_prob: true}
qwen3_5_text: &qwen3_5
  <<: *llama
  head_dim: 64
  rms_norm_eps: 1.0e-6  # llama.cpp also takes it for the delta rule's norms, where it is fixed
  rope_parameters:
    {<<: *rope, partial_rotary_factor: 0.25, mrope_section: [3, 3, 2], mrope_interleaved: true}
  layer_types: [linear_attention, full_attention]
  linear_key_head_dim: 32
  linear_value_head_dim: 32
  linear_num_key_heads: 2
  linear_num_value_heads: 6
qwen3_5_moe_text: &qwen3_5_moe
  <<: [*qwen3_5, *experts]
  shared_expert_intermediate_size: 160
  linear_num_value_heads: 2
  rope_parameters: {<<: *yarn, partial_rotary_factor: 0.25, mrope_section: [3, 3, 2]}
qwen3_5:
  text_config: {<<: *qwen3_5, rope_parameters: {<<: *yarn, partial_rotary_factor: 0.25}}
  vision_config: &qwen_tower
    {depth: 1, hidden_size: 32, intermediate_size: 32, num_heads: 2, out_hidden_size: 128,
     patch_size: 2, num_position_embeddings: 4}
  tie_word_embeddings: true
qwen3_5_moe: {text_config: *qwen3_5_moe, vision_config: *qwen_tower}

gemma: *llama
gemma2:
  <<: &gemma {<<: *llama, sliding_window: 6, query_pre_attn_scalar: 48}
  attn_logit_softcapping: 2.0
  final_logit_softcapping: 3.0
gemma3_text: &gemma3
  <<: *gemma
  num_hidden_layers: 6
  final_logit_softcapping: 3.0
  rope_parameters:
    {full_attention: *linear, sliding_attention: &local {<<: *rope, rope_theta: 50.0}}
gemma3:
  text_config: {<<: *gemma3, final_logit_softcapping: null}
  vision_config: {<<: *tower, image_size: 8, patch_size: 2}
  mm_tokens_per_image: 4
gemma4_text: &gemma4
  <<: *llama
  num_hidden_layers: 4
  sliding_window: 6
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
  head_dim: 32
  global_head_dim: 64
  num_kv_shared_layers: 2
  use_double_wide_mlp: true
  hidden_size_per_layer_input: 32
  vocab_size_per_layer_input: 256
  final_logit_softcapping: 3.0
  rope_parameters:
    full_attention: {<<: *rope, rope_type: proportional, partial_rotary_factor: 0.25}
    sliding_attention: *local
gemma4:
  text_config:
    <<: *gemma4
    num_kv_shared_layers: 0
    hidden_size_per_layer_input: 0
    attention_k_eq_v: true
    num_global_key_value_heads: 1
    enable_moe_block: true
    num_experts: 4
    top_k_experts: 2
    moe_intermediate_size: 64
  vision_config: {<<: *tower, num_key_value_heads: 2, head_dim: 16, position_embedding_size: 4}

phi3:
  <<: *qwen2
  original_max_position_embeddings: 8
  rope_parameters: {<<: *longrope, partial_rotary_factor: 0.5}
phi3, short text:
  <<: *qwen2
  original_max_position_embeddings: 512
  rope_parameters:
    {<<: *longrope, partial_rotary_factor: 0.5, factor: 2.0, original_max_position_embeddings: 512}

granite: &granite
  <<: *qwen2
  rope_parameters: *rope
  attention_multiplier: 0.3
  embedding_multiplier: 3
  residual_multiplier: 0.6
  logits_scaling: 2
granitemoe: &granitemoe {<<: *granite, num_local_experts: 4, num_experts_per_tok: 2}
granitemoeshared: {<<: *granitemoe, shared_intermediate_size: 160, tie_word_embeddings: true}

gpt2:
  {vocab_size: 256, n_layer: 2, n_embd: 128, n_head: 4, n_inner: 96, layer_norm_epsilon: 1.0e-3,
   bos_token_id: 0, eos_token_id: 1}
gpt_oss: {<<: *mixtral, sliding_window: 6, rope_parameters: *yarn}

olmo2: &olmo2 {<<: *qwen2, rope_parameters: *rope}
olmo3:
  <<: *olmo2
  num_hidden_layers: 4
  sliding_window: 6
  rope_parameters: {full_attention: *yarn, sliding_attention: *rope}
olmoe: {<<: [*olmo2, *experts], num_key_value_heads: 4}

glm4: {<<: *llama, rope_parameters: {<<: *yarn, partial_rotary_factor: 0.5}}
glm4_moe:
  <<:
    - *llama
    - &routed
      {first_k_dense_replace: 1, n_routed_experts: 8, num_experts_per_tok: 3, n_group: 4,
       topk_group: 2, n_shared_experts: 2, moe_intermediate_size: 32, routed_scaling_factor: 2.5}
  rope_parameters: {<<: *rope, partial_rotary_factor: 0.5}
  attention_bias: true
  use_qk_norm: true
deepseek_v3: &deepseek
  <<: [*routed, *llama]
  num_key_value_heads: 4
  head_dim: 16
  rms_norm_eps: 1.0e-6  # which transformers fixes for the norms of the latent vectors
  q_lora_rank: 96
  kv_lora_rank: 64
  qk_rope_head_dim: 16
  qk_nope_head_dim: 32
  v_head_dim: 48
  rope_parameters: {<<: *yarn, mscale: 1.0, mscale_all_dim: 1.0}
deepseek_v2:
  <<: *deepseek
  q_lora_rank: null
  n_group: 1
  topk_group: 1
  rope_parameters: {<<: *yarn, mscale: 0.707, mscale_all_dim: 0.707}
glm4_moe_lite: {<<: *deepseek, rope_parameters: *rope, n_group: 1, topk_group: 1}
