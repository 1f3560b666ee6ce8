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
gemma4: {text_config: *gemma4}
qwen2_moe: {mlp_only_layers: [0]}
llama4_text: &llama4 {interleave_moe_layer_step: 2, no_rope_layer_interval: 2}
llama4: {text_config: *llama4}
deepseek_v3: {first_k_dense_replace: 1}
jamba: {attn_layer_period: 2, attn_layer_offset: 1, expert_layer_period: 2, expert_layer_offset: 1}
