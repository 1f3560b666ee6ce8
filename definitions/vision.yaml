# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Image-text-to-text models. Their towers and projectors are kept as they are.
---
model_types: [chameleon]
shared_input_verified_model_types: [chameleon]
extends: qwen3
outside: [model.vqmodel:subtree]
---
model_types: [cosmos3_edge]
shared_input_verified_model_types: [cosmos3_edge]
extends: llama
decoder_prefix: model.language_model.layers
replace:
  mlp: [fc1:0:up, fc2:1:down]
outside: [model.visual:subtree, model.projector:subtree]
---
model_types: [kosmos-2.5]
shared_input_verified_model_types: [kosmos-2.5]
pre_lm_head_norm_module: text_model.model.layer_norm
outside:
  [text_model.model.embed_tokens:embedding, text_model.model.segment_emb, text_model.lm_head:head,
   vision_model:subtree, image_to_text_projection:subtree]
module_tree:
  - text_model
  - model
  - layers
  - "#"
  - self_attn_layer_norm: self_attn_layer_norm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, out_proj:1:o]
    final_layer_norm: final_layer_norm:!:norm
    ffn: [fc1:0:up, fc2:1:down, ffn_layernorm:!]
---
model_types: [emu3]
shared_input_verified_model_types: [emu3]
extends: llama
decoder_prefix: model.text_model.layers
outside: [model.vqmodel:subtree]
---
model_types: [idefics2]
shared_input_verified_model_types: [idefics2]
extends: mistral
tree_from: text_config
decoder_prefix: model.text_model.layers
outside: [model.vision_model:subtree, model.connector:subtree]
---
model_types: [idefics3, smolvlm]
shared_input_verified_model_types: [idefics3, smolvlm]
extends: llama
tree_from: text_config
decoder_prefix: model.text_model.layers
outside: [model.vision_model:subtree, model.connector:subtree]
---
model_types: [got_ocr2, internvl, pp_chart2table]
shared_input_verified_model_types: [got_ocr2, internvl, pp_chart2table]
extends: qwen2
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [llava, vipllava]
shared_input_verified_model_types: [llava, vipllava]
extends: llama
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [llava_next]
shared_input_verified_model_types: [llava_next]
extends: llava
outside: [model.image_newline]
---
model_types: [llava_next_video]
shared_input_verified_model_types: [llava_next_video]
extends: llava_next
outside: [model.vision_resampler:subtree]
---
model_types: [llava_onevision]
shared_input_verified_model_types: [llava_onevision]
extends: qwen2
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.image_newline, model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [ovis2]
shared_input_verified_model_types: [ovis2]
extends: qwen2
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.visual_embeddings_table]
---
model_types: [paddleocr_vl]
shared_input_verified_model_types: [paddleocr_vl]
extends: llama
decoder_prefix: model.language_model.layers
outside: [model.visual:subtree, model.projector:subtree]
---
model_types: [video_llama_3]
shared_input_verified_model_types: [video_llama_3]
extends: qwen2
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_model:subtree, model.projector:subtree]
---
model_types: [video_llava]
shared_input_verified_model_types: [video_llava]
extends: llama
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.video_tower:subtree, model.image_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [apertus1p5]
shared_input_verified_model_types: [apertus1p5]
extends: apertus1p5_text
decoder_prefix: model.language_model.layers
outside: [model.vision_tokenizer:subtree, model.audio_tokenizer:subtree]
---
model_types: [cosmos3_omni]
shared_input_verified_model_types: [cosmos3_omni]
extends: qwen3
decoder_prefix: model.language_model.layers
outside: [model.visual:subtree]
---
model_types: [lighton_ocr]
shared_input_verified_model_types: [lighton_ocr]
extends: qwen3
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_encoder:subtree, model.vision_projection:subtree]
---
model_types: [llava_onevision1_5]
shared_input_verified_model_types: [llava_onevision1_5]
extends: qwen3
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.visual:subtree]
---
model_types: [moss_transcribe_diarize]
shared_input_verified_model_types: [moss_transcribe_diarize]
extends: qwen3
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.audio_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [ovis2_5, qianfan_ocr]
shared_input_verified_model_types: [ovis2_5, qianfan_ocr]
extends: qwen3
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
# No tree_from: checkpoints call the decoder exaone4_5_text, which transformers reads as exaone4.
model_types: [exaone4_5]
shared_input_verified_model_types: [exaone4_5]
extends: exaone4
decoder_prefix: model.language_model.layers
outside: [model.visual:subtree]
---
model_types: [hyperclovax_vision_v2]
shared_input_verified_model_types: [hyperclovax_vision_v2]
extends: hyperclovax
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_model:subtree, model.projector]
---
model_types: [aria]
shared_input_verified_model_types: [aria]
extends: aria_text
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [muse_glimmer]
shared_input_verified_model_types: [muse_glimmer]
extends: gemma2
decoder_prefix: model.language_model.layers
add:
  self_attn: [gate_proj:0:in=x]
outside: [model.vision_tower:subtree, model.vision_adapter:subtree, model.vision_projection]
---
model_types: [minicpm_ocr, minicpmv4_6, minicpmv4_7]
shared_input_verified_model_types: [minicpm_ocr, minicpmv4_6, minicpmv4_7]
extends: qwen3_5_text
tree_from: text_config
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.merger:subtree]
---
model_types: [step3p7]
shared_input_verified_model_types: [step3p7]
extends: laguna
decoder_prefix: model.language_model.layers
dynamic_expert_index: [n_routed_experts, num_local_experts, moe_num_experts]
outside: [model.vision_model:subtree, model.multi_modal_projector]
---
model_types: [minimax_m3_vl]
shared_input_verified_model_types: [minimax_m3_vl]
extends: minimax_m3_vl_text
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.multi_modal_projector:subtree]
---
model_types: [inkling_mm_model]
shared_input_verified_model_types: [inkling_mm_model]
extends: inkling_text
decoder_prefix: model.language_model.layers
outside: [model.audio_tower:subtree, model.vision_tower:subtree]
---
model_types: [ernie4_5_vl_moe]
shared_input_verified_model_types: [ernie4_5_vl_moe]
extends: qwen2_moe
decoder_prefix: model.language_model.layers
dynamic_expert_index: [moe_num_experts, num_experts]
replace:
  mlp:moe:
    "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    shared_experts: [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    text_moe:
      gate: [moe_statics:!, weight:!]
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
    vision_moe:
      gate: [weight:!, moe_statics:!]
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
outside: [model.vision_tower:subtree, model.resampler_model:subtree]
---
model_types: [dots3_note]
shared_input_verified_model_types: [dots3_note]
extends: dots3_note_text
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree, model.audio_tower:subtree]
---
model_types: [muse_spark]
shared_input_verified_model_types: [muse_spark]
dynamic_expert_index: num_local_experts
layer_modules_strict: false
pre_lm_head_norm_module: model.language_model.norm
outside:
  [model.vision_tower:subtree, model.language_model.embed_tokens:embedding,
   model.vision_adapter:subtree, model.vision_projection, model.audio_tower:subtree, lm_head:head]
module_tree:
  - model
  - language_model
  - layers
  - "#"
  - input_layernorm: input_layernorm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, gate_proj:0:in=x, o_proj:1:o]
    post_attention_residual_gate: post_attention_residual_gate:!
    pre_feedforward_layernorm: pre_feedforward_layernorm:!:norm
    mlp:moe:
      "": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
      gate: gate:!
      pre_expert_proj: pre_expert_proj:0
      pre_expert_norm: pre_expert_norm:!
      experts:
        "#": [gate_proj:0:gate:in=x, up_proj:0:up:in=x, down_proj:1:down]
        post_expert_norm: post_expert_norm:!
      post_expert_proj: post_expert_proj:0
    post_feedforward_layernorm: post_feedforward_layernorm:!:norm
    post_feedforward_residual_gate: post_feedforward_residual_gate:!
---
model_types: [inkling2]
shared_input_verified_model_types: [inkling2]
extends: inkling2_text
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree]
---
model_types: [inkling2_loop]
shared_input_verified_model_types: [inkling2_loop]
extends: inkling2_loop_text
decoder_prefix: model.language_model.layers
outside: [model.vision_tower:subtree]
