# What each shipped definition must compile to: its decoder prefixes, the blocks of matrices to
# quantize in order, and the linear modules that it keeps. A test holds this against the real models.
- decoders:
    model.layers: [afmoe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.gate_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: mlp.router.gate
- decoders:
    model.layers: [apertus, apertus1p5_text, arcee, jais2, nemotron]
    model.language_model.layers: [apertus1p5]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.up_proj
    - mlp.down_proj
- decoders:
    model.language_model.layers: [aria]
    model.layers: [aria_text, kolibri1, solar_open]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
- decoders:
    model.layers: [axk1]
  blocks:
    - self_attn.q_a_proj self_attn.kv_a_proj_with_mqa
    - self_attn.q_b_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
- decoders:
    model.layers: [axk2]
  blocks:
    - self_attn.q_a_proj self_attn.kv_a_proj_with_mqa
    - self_attn.q_gate_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: input_layernorm.mlp.fc1 input_layernorm.mlp.fc2 post_attention_layernorm.mlp.fc1
    post_attention_layernorm.mlp.fc2 self_attn.indexer.weights_proj self_attn.indexer.wk
    self_attn.indexer.wq_b
- decoders:
    model.language_model.layers: [aya_vision, cohere2_vision, cohere_compass, cosmos3_omni,
      deepseek_vl, deepseek_vl_hybrid, exaone4_5, gemma3, gemma4_unified, got_ocr2, granite4_vision,
      hunyuan_vl, hyperclovax_vision_v2, internvl, janus, lighton_ocr, llava, llava_next,
      llava_next_video, llava_onevision, llava_onevision1_5, mistral3, molmo2, molmo3,
      moss_transcribe_diarize, ovis2, ovis2_5, paddleocr_vl, paligemma, pp_chart2table, qianfan_ocr,
      qwen2_5_omni_thinker, qwen2_5_vl, qwen2_vl, qwen3_vl, video_llama_3, video_llava, vipllava]
    model.layers: [bitnet, chameleon, cohere, cohere2, cohere_compass_text, cwm, diffllama,
      ernie4_5, exaone, exaone4, gemma, gemma2, gemma3_text, gemma4_unified_text, granite,
      granite_swa, helium, hunyuan_v1_dense, hyperclovax, internlm3, iquestcoder, llama, ministral,
      ministral3, mistral, olmo, olmo2, olmo3, qwen2, qwen3, seed_oss, smollm3, stablelm,
      vaultgemma]
    model.text_model.layers: [emu3, granite_docling, idefics2, idefics3, smolvlm]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
- decoders:
    model.layers: [bailing_hybrid]
  blocks:
    - self_attn.q_proj self_attn.q_a_proj self_attn.kv_a_proj_with_mqa self_attn.k_proj
      self_attn.v_proj self_attn.forget_gate.f_proj
    - self_attn.q_b_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: self_attn.b_proj self_attn.g_proj
- decoders:
    model.layers: [bamba, falcon_h1]
  blocks:
    - mamba.in_proj
    - mamba.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - feed_forward.gate_proj feed_forward.up_proj
    - feed_forward.down_proj
- decoders:
    model.decoder.layers: [bart, bigbird_pegasus, blenderbot, blenderbot-small, marian, mbart, mvp,
      pegasus, plbart, trocr, whisper]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.out_proj
    - fc1
    - fc2
  kept: encoder_attn.k_proj encoder_attn.out_proj encoder_attn.q_proj encoder_attn.v_proj
- decoders:
    model.layers: [beam]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.gate_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
- decoders:
    bert.encoder.layer: [bert, bert-generation, big_bird, megatron-bert]
    roberta.encoder.layer: [camembert, roberta, xlm-roberta, xlm-roberta-xl]
    data2vec_text.encoder.layer: [data2vec-text]
    electra.encoder.layer: [electra]
    ernie.encoder.layer: [ernie]
    git.encoder.layer: [git]
    rembert.encoder.layer: [rembert]
    roberta_prelayernorm.encoder.layer: [roberta-prelayernorm]
    roc_bert.encoder.layer: [roc_bert]
    roformer.encoder.layer: [roformer]
  blocks:
    - attention.self.query attention.self.key attention.self.value
    - attention.output.dense
    - intermediate.dense
    - output.dense
- decoders:
    biogpt.layers: [biogpt]
    model.decoder.layers: [opt]
    model.layers: [xglm]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.out_proj
    - fc1
    - fc2
- decoders:
    transformer.h: [bloom, falcon]
  blocks:
    - self_attention.query_key_value
    - self_attention.dense
    - mlp.dense_h_to_4h
    - mlp.dense_4h_to_h
- decoders:
    transformer.h: [codegen]
  blocks:
    - attn.qkv_proj
    - attn.out_proj
    - mlp.fc_in
    - mlp.fc_out
- decoders:
    model.layers: [cohere2_moe, dots1, exaone_moe, glm4_moe, hy_v3, kolibri1_1, param2moe,
      sarvam_moe]
    model.language_model.layers: [deepseek_ocr2, glm4v_moe, unlimited_ocr]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
- decoders:
    model.language_model.layers: [cosmos3_edge]
    model.layers: [nanochat]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.fc1
    - mlp.fc2
- decoders:
    cpmant.encoder.layers: [cpmant]
  blocks:
    - self_att.self_attention.project_q self_att.self_attention.project_k
      self_att.self_attention.project_v
    - self_att.self_attention.attention_out
    - ffn.ffn.w_in.w_0 ffn.ffn.w_in.w_1
    - ffn.ffn.w_out
- decoders:
    transformer.h: [ctrl]
  blocks:
    - multi_head_attention.Wq multi_head_attention.Wk multi_head_attention.Wv
    - multi_head_attention.dense
    - ffn.0
    - ffn.2
- decoders:
    transformer.blocks: [dbrx]
  blocks:
    - norm_attn_norm.attn.Wqkv
    - norm_attn_norm.attn.out_proj
  kept: ffn.router.layer
- decoders:
    model.layers: [deepseek_v2, deepseek_v3, glm4_moe_lite, mistral4, sarvam_mla]
    model.language_model.layers: [kimi_k25]
  blocks:
    - self_attn.q_a_proj self_attn.q_proj self_attn.kv_a_proj_with_mqa
    - self_attn.q_b_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
- decoders:
    model.layers: [deepseek_v32, glm_moe_dsa]
  blocks:
    - self_attn.q_a_proj self_attn.kv_a_proj_with_mqa
    - self_attn.q_b_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: self_attn.indexer.weights_proj self_attn.indexer.wk self_attn.indexer.wq_b
- decoders:
    model.layers: [deepseek_v4]
  blocks:
    - self_attn.q_a_proj self_attn.kv_proj self_attn.compressor.kv_proj
      self_attn.compressor.gate_proj
    - self_attn.q_b_proj
    - self_attn.o_a_proj
    - self_attn.o_b_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: self_attn.compressor.indexer.gate_proj self_attn.compressor.indexer.kv_proj
    self_attn.compressor.indexer.q_b_proj self_attn.compressor.indexer.scorer.weights_proj
- decoders:
    model.layers: [deepseek_v41]
  blocks:
    - self_attn.q_a_proj self_attn.kv_proj self_attn.compressor.kv_proj
      self_attn.compressor.gate_proj
    - self_attn.q_b_proj
    - self_attn.o_a_proj
    - self_attn.o_b_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
- decoders:
    model.encoder.language_model.layers model.decoder.layers: [diffusion_gemma]
  blocks: []
  kept: experts.#.down_proj experts.#.gate_proj experts.#.up_proj mlp.down_proj mlp.gate_proj
    mlp.up_proj router.proj self_attn.k_proj self_attn.o_proj self_attn.q_proj self_attn.v_proj
- decoders:
    model.layers: [doge]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
  kept: mlp.router_gate self_attn.dt_proj
- decoders:
    model.layers: [dory]
    model.L_module.layers model.H_module.layers: [hrm_text]
    model.language_model.layers: [muse_glimmer]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.gate_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
- decoders:
    model.language_model.layers: [dots3_note]
    model.layers: [dots3_note_text]
  blocks:
    - self_attn.q_a_proj self_attn.kv_a_proj_with_mqa
    - self_attn.q_b_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: self_attn.g_proj self_attn.indexer.weights_proj self_attn.indexer.wk self_attn.indexer.wq_b
- decoders:
    model.layers: [ergo]
  blocks:
    - self_attn.qkv_proj
    - self_attn.o_proj
    - mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: mlp.gate.linear
- decoders:
    model.layers: [ernie4_5_moe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
- decoders:
    model.language_model.layers: [ernie4_5_vl_moe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
    - mlp.text_moe.experts.#.gate_proj mlp.text_moe.experts.#.up_proj
    - mlp.text_moe.experts.#.down_proj
    - mlp.vision_moe.experts.#.gate_proj mlp.vision_moe.experts.#.up_proj
    - mlp.vision_moe.experts.#.down_proj
- decoders:
    backbone.layers: [falcon_mamba, mamba]
  blocks:
    - mixer.in_proj
    - mixer.x_proj
    - mixer.out_proj
  kept: mixer.dt_proj
- decoders:
    model.layers: [flex_olmo, gpt_oss, minimax_m2, mixtral, olmoe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
- decoders:
    model.layers: [flint]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_expert.gate_proj mlp.shared_expert.up_proj
    - mlp.shared_expert.down_proj
- decoders:
    model.language_model.layers: [fuyu]
    model.layers: [persimmon]
  blocks:
    - self_attn.query_key_value
    - self_attn.dense
    - mlp.dense_h_to_4h
    - mlp.dense_4h_to_h
- decoders:
    model.language_model.layers: [gemma3n]
  blocks:
    - laurel.linear_left
    - laurel.linear_right
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - per_layer_input_gate
    - per_layer_projection
- decoders:
    model.layers: [gemma3n_text]
  blocks:
    - laurel.linear_left
    - laurel.linear_right
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - per_layer_input_gate
    - per_layer_projection
  kept: altup.correction_coefs altup.modality_router altup.prediction_coefs
- decoders:
    model.language_model.layers: [gemma4]
    model.layers: [gemma4_text]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - experts.#.gate_proj experts.#.up_proj
    - experts.#.down_proj
    - per_layer_input_gate
    - per_layer_projection
  kept: router.proj
- decoders:
    model.layers: [glm, glm4]
    model.language_model.layers: [glm46v, glm4v, glm_ocr, glmga]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_up_proj
    - mlp.down_proj
- decoders:
    model.language_model.layers: [glm5_next]
  blocks:
    - self_attn.q_a_proj self_attn.kv_a_proj_with_mqa self_attn.q_proj self_attn.k_proj
      self_attn.v_proj self_attn.forget_gate.f_a_proj self_attn.g_a_proj self_attn.b_proj
    - self_attn.q_b_proj self_attn.kv_b_proj self_attn.forget_gate.f_b_proj self_attn.g_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: self_attn.indexer.weights_proj self_attn.indexer.wk self_attn.indexer.wq_b
- decoders:
    transformer.h: [gpt-sw3, gpt2, gpt_bigcode, openai-gpt]
  blocks:
    - attn.c_attn
    - attn.c_proj
    - mlp.c_fc
    - mlp.c_proj
- decoders:
    transformer.h: [gpt_neo]
  blocks:
    - attn.attention.q_proj attn.attention.k_proj attn.attention.v_proj
    - attn.attention.out_proj
    - mlp.c_fc
    - mlp.c_proj
- decoders:
    gpt_neox.layers: [gpt_neox]
    gpt_neox_japanese.layers: [gpt_neox_japanese]
  blocks:
    - attention.query_key_value
    - attention.dense
    - mlp.dense_h_to_4h
    - mlp.dense_4h_to_h
- decoders:
    transformer.h: [gptj]
  blocks:
    - attn.q_proj attn.k_proj attn.v_proj
    - attn.out_proj
    - mlp.fc_in
    - mlp.fc_out
- decoders:
    model.layers: [granitemoe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - block_sparse_moe.experts.#.gate_proj block_sparse_moe.experts.#.up_proj
    - block_sparse_moe.experts.#.down_proj
- decoders:
    model.layers: [granitemoe_swa, granitemoeshared]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - block_sparse_moe.experts.#.gate_proj block_sparse_moe.experts.#.up_proj
    - block_sparse_moe.experts.#.down_proj
    - shared_mlp.input_linear
    - shared_mlp.output_linear
- decoders:
    model.layers: [granitemoehybrid]
  blocks:
    - mamba.in_proj
    - mamba.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - block_sparse_moe.experts.#.gate_proj block_sparse_moe.experts.#.up_proj
    - block_sparse_moe.experts.#.down_proj
    - shared_mlp.input_linear
    - shared_mlp.output_linear
- decoders:
    model.layers: [hunyuan_v1_moe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.shared_mlp.gate_proj mlp.shared_mlp.up_proj
    - mlp.shared_mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: mlp.gate.wg
- decoders:
    model.layers: [hy_v4]
    model.language_model.layers: [hy_v4_vl]
  blocks:
    - self_attn.q_a_proj self_attn.kv_a_proj_with_mqa self_attn.gate_proj
    - self_attn.q_b_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: self_attn.indexer.weights_proj self_attn.indexer.wk self_attn.indexer.wq_b
- decoders:
    model.language_model.layers: [inkling2]
    model.layers: [inkling2_text]
  blocks:
    - self_attn.q_proj.linear self_attn.k_proj.linear self_attn.v_proj.linear
      self_attn.relative_position_bias.linear self_attn.o_proj.gate_proj
    - self_attn.o_proj.linear
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: self_attn.k_proj.sconv.weight_proj self_attn.sink_proj self_attn.v_proj.sconv.weight_proj
- decoders:
    model.language_model.layers: [inkling2_loop]
    model.layers: [inkling2_loop_text]
  blocks:
    - self_attn.q_proj.linear self_attn.k_proj.linear self_attn.v_proj.linear
      self_attn.relative_position_bias.linear self_attn.o_proj.gate_proj
    - self_attn.o_proj.linear
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: self_attn.k_proj.sconv.weight_proj self_attn.sink_proj self_attn.v_proj.sconv.weight_proj
    q_message_gate.down_proj q_message_gate.forget_gate_proj q_message_gate.message_gate_proj
    k_message_gate.down_proj k_message_gate.forget_gate_proj k_message_gate.message_gate_proj
    v_message_gate.down_proj v_message_gate.forget_gate_proj v_message_gate.message_gate_proj
    mlp_message_gate.down_proj mlp_message_gate.forget_gate_proj mlp_message_gate.message_gate_proj
- decoders:
    model.language_model.layers: [inkling_mm_model]
    model.layers: [inkling_text]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.r_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
- decoders:
    model.layers: [jamba]
  blocks:
    - mamba.in_proj
    - mamba.x_proj
    - mamba.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - feed_forward.gate_proj feed_forward.up_proj
    - feed_forward.down_proj
    - feed_forward.experts.#.gate_proj feed_forward.experts.#.up_proj
    - feed_forward.experts.#.down_proj
  kept: mamba.dt_proj
- decoders:
    model.layers: [kimi_linear]
  blocks:
    - self_attn.q_proj self_attn.q_a_proj self_attn.kv_a_proj_with_mqa self_attn.k_proj
      self_attn.v_proj self_attn.forget_gate.f_a_proj self_attn.g_a_proj self_attn.b_proj
    - self_attn.q_b_proj self_attn.kv_b_proj self_attn.forget_gate.f_b_proj self_attn.g_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
- decoders:
    text_model.model.layers: [kosmos-2.5]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.out_proj
    - ffn.fc1
    - ffn.fc2
- decoders:
    model.layers: [laguna]
    model.language_model.layers: [step3p7]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: self_attn.g_proj
- decoders:
    model.layers: [lara_mini]
  blocks:
    - linear_attn.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_expert.gate_proj mlp.shared_expert.up_proj
    - mlp.shared_expert.down_proj
  kept: linear_attn.in_proj_a linear_attn.in_proj_b linear_attn.in_proj_qkv linear_attn.in_proj_z
- decoders:
    model.layers: [lfm2]
    model.language_model.layers: [lfm2_vl]
  blocks:
    - conv.in_proj
    - conv.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.out_proj
    - feed_forward.w1 feed_forward.w3
    - feed_forward.w2
- decoders:
    model.layers: [lfm2_moe]
  blocks:
    - conv.in_proj
    - conv.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.out_proj
    - feed_forward.w1 feed_forward.w3
    - feed_forward.w2
    - feed_forward.experts.#.gate_proj feed_forward.experts.#.up_proj
    - feed_forward.experts.#.down_proj
- decoders:
    model.layers: [lfm3]
    model.language_model.layers: [lfm3_vl]
  blocks:
    - conv.in_proj
    - conv.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - feed_forward.w1 feed_forward.w3
    - feed_forward.w2
  kept: self_attn.g_proj
- decoders:
    language_model.model.layers: [llama4]
    model.layers: [llama4_text]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - feed_forward.gate_proj feed_forward.up_proj
    - feed_forward.down_proj
    - feed_forward.experts.#.gate_proj feed_forward.experts.#.up_proj
    - feed_forward.experts.#.down_proj
    - feed_forward.shared_expert.gate_proj feed_forward.shared_expert.up_proj
    - feed_forward.shared_expert.down_proj
  kept: feed_forward.router
- decoders:
    model.layers: [longcat_flash]
  blocks:
    - self_attn.0.q_a_proj self_attn.0.kv_a_proj_with_mqa
    - self_attn.0.q_b_proj self_attn.0.kv_b_proj
    - self_attn.0.o_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlps.0.gate_proj mlps.0.up_proj
    - mlps.0.down_proj
    - self_attn.1.q_a_proj self_attn.1.kv_a_proj_with_mqa
    - self_attn.1.q_b_proj self_attn.1.kv_b_proj
    - self_attn.1.o_proj
    - mlps.1.gate_proj mlps.1.up_proj
    - mlps.1.down_proj
  kept: mlp.router.classifier
- decoders:
    backbone.layers: [mamba2]
  blocks:
    - mixer.in_proj
    - mixer.out_proj
- decoders:
    model.layers: [mellum, mimo_v2_flash, qwen3_moe]
    model.language_model.layers: [qwen3_omni_moe_thinker, qwen3_vl_moe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
- decoders:
    model.layers: [minicpm3, youtu]
  blocks:
    - self_attn.q_a_proj self_attn.q_proj self_attn.kv_a_proj_with_mqa
    - self_attn.q_b_proj self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
- decoders:
    model.layers: [minicpm5_moe]
  blocks:
    - self_attn.q_gate_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
- decoders:
    model.language_model.layers: [minicpm_ocr, minicpmv4_6, minicpmv4_7, qwen3_5]
    model.layers: [qwen3_5_text]
  blocks:
    - linear_attn.in_proj_qkv linear_attn.in_proj_z
    - linear_attn.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
  kept: linear_attn.in_proj_a linear_attn.in_proj_b
- decoders:
    model.layers: [minimax]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.qkv_proj self_attn.output_gate
    - self_attn.o_proj self_attn.out_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
- decoders:
    model.language_model.layers: [minimax_m3_vl]
    model.layers: [minimax_m3_vl_text]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_up_proj
    - mlp.down_proj
    - mlp.shared_experts.gate_up_proj
    - mlp.shared_experts.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: self_attn.indexer.k_proj self_attn.indexer.q_proj
- decoders:
    model.language_model.layers: [mistral_large4]
  blocks:
    - self_attn.q_proj self_attn.kv_a_proj_with_mqa
    - self_attn.kv_b_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.shared_experts.gate_proj mlp.shared_experts.up_proj
    - mlp.shared_experts.down_proj
  kept: self_attn.indexer.weights_proj self_attn.indexer.wk self_attn.indexer.wq_b
- decoders:
    model.language_model.layers: [mllama]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
  kept: cross_attn.k_proj cross_attn.o_proj cross_attn.q_proj cross_attn.v_proj
- decoders:
    model.layers: [modernbert-decoder]
  blocks:
    - attn.q_proj attn.k_proj attn.v_proj
    - attn.Wo
    - mlp.Wi
    - mlp.Wo
- decoders:
    model.layers: [moshi]
  blocks:
    - self_attn.q_proj.linear self_attn.k_proj.linear self_attn.v_proj.linear
    - self_attn.o_proj.linear
    - mlp.fc1
    - mlp.fc2
- decoders:
    transformer.blocks: [mpt]
  blocks:
    - attn.Wqkv
    - attn.out_proj
    - ffn.up_proj
    - ffn.down_proj
- decoders:
    model.language_model.layers: [muse_spark]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.gate_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.pre_expert_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
    - mlp.post_expert_proj
- decoders:
    model.layers: [nemotron_h]
    language_model.model.layers: [nemotron_h_omni]
  blocks:
    - mixer.q_proj mixer.k_proj mixer.v_proj mixer.up_proj mixer.in_proj
    - mixer.o_proj mixer.down_proj mixer.out_proj
    - mixer.fc1_latent_proj
    - mixer.experts.#.up_proj
    - mixer.experts.#.down_proj
    - mixer.fc2_latent_proj
    - mixer.shared_experts.up_proj
    - mixer.shared_experts.down_proj
- decoders:
    model.layers: [olmo_hybrid]
  blocks:
    - linear_attn.q_proj linear_attn.k_proj linear_attn.v_proj linear_attn.g_proj
    - linear_attn.o_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
  kept: linear_attn.a_proj linear_attn.b_proj
- decoders:
    model.layers: [phi]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.dense
    - mlp.fc1
    - mlp.fc2
- decoders:
    model.layers: [phi3, phi4_multimodal]
  blocks:
    - self_attn.qkv_proj
    - self_attn.o_proj
    - mlp.gate_up_proj
    - mlp.down_proj
- decoders:
    model.layers: [phimoe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: mlp.router
- decoders:
    model.layers: [qwen2_moe]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.shared_expert.gate_proj mlp.shared_expert.up_proj
    - mlp.shared_expert.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: mlp.shared_expert_gate
- decoders:
    model.language_model.layers: [qwen3_5_moe]
    model.layers: [qwen3_5_moe_text]
  blocks:
    - linear_attn.in_proj_qkv linear_attn.in_proj_z
    - linear_attn.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.shared_expert.gate_proj mlp.shared_expert.up_proj
    - mlp.shared_expert.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: linear_attn.in_proj_a linear_attn.in_proj_b mlp.shared_expert_gate
- decoders:
    model.layers: [qwen3_next]
  blocks:
    - linear_attn.in_proj_qkvz
    - linear_attn.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
    - mlp.shared_expert.gate_proj mlp.shared_expert.up_proj
    - mlp.shared_expert.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: linear_attn.in_proj_ba mlp.shared_expert_gate
- decoders:
    model.language_model.layers: [qwen4]
    model.layers: [qwen4_text]
  blocks:
    - linear_attn.in_proj_qkv linear_attn.in_proj_z
    - linear_attn.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.gate_proj mlp.up_proj
    - mlp.down_proj
  kept: attn_hyper_connection.block_inject_weight attn_hyper_connection.input_mix_weight_down
    attn_hyper_connection.input_mix_weight_up linear_attn.in_proj_a linear_attn.in_proj_b
    mlp_hyper_connection.block_inject_weight mlp_hyper_connection.input_mix_weight_down
    mlp_hyper_connection.input_mix_weight_up self_attn.indexer.index_qk_proj
- decoders:
    model.language_model.layers: [qwen4_exp, qwen4_moe]
    model.layers: [qwen4_exp_text, qwen4_moe_text]
  blocks:
    - linear_attn.in_proj_qkv linear_attn.in_proj_z
    - linear_attn.out_proj
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.shared_expert.gate_proj mlp.shared_expert.up_proj
    - mlp.shared_expert.down_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: attn_hyper_connection.block_inject_weight attn_hyper_connection.input_mix_weight_down
    attn_hyper_connection.input_mix_weight_up linear_attn.in_proj_a linear_attn.in_proj_b
    mlp.shared_expert_gate mlp_hyper_connection.block_inject_weight
    mlp_hyper_connection.input_mix_weight_down mlp_hyper_connection.input_mix_weight_up ple.key_proj
    ple.value_proj self_attn.indexer.index_qk_proj
- decoders:
    model.layers: [recurrent_gemma]
  blocks:
    - temporal_block.q_proj temporal_block.k_proj temporal_block.v_proj temporal_block.linear_y
      temporal_block.linear_x
    - temporal_block.o_proj temporal_block.linear_out
    - mlp_block.gate_proj mlp_block.up_proj
    - mlp_block.down_proj
- decoders:
    rwkv.blocks: [rwkv]
  blocks:
    - attention.key attention.value attention.receptance
    - feed_forward.key feed_forward.receptance
  kept: attention.output feed_forward.value
- decoders:
    model.layers: [starcoder2]
  blocks:
    - self_attn.q_proj self_attn.k_proj self_attn.v_proj
    - self_attn.o_proj
    - mlp.c_fc
    - mlp.c_proj
- decoders:
    transformer.layer: [xlnet]
  blocks:
    - ff.layer_1
    - ff.layer_2
- decoders:
    backbone.blocks: [xlstm]
  blocks:
    - mlstm_layer.q mlstm_layer.k mlstm_layer.v mlstm_layer.ogate_preact
    - mlstm_layer.out_proj
    - ffn.proj_up_gate ffn.proj_up
    - ffn.proj_down
  kept: mlstm_layer.fgate_preact mlstm_layer.igate_preact
- decoders:
    model.layers: [zamba]
  blocks:
    - mamba.in_proj
    - mamba.out_proj
    - linear
    - mamba_decoder.mamba.in_proj
    - mamba_decoder.mamba.out_proj
  kept: shared_transf.feed_forward.down_proj shared_transf.feed_forward.gate_proj
    shared_transf.feed_forward.up_proj shared_transf.self_attn.k_proj shared_transf.self_attn.o_proj
    shared_transf.self_attn.q_proj shared_transf.self_attn.v_proj
- decoders:
    model.layers: [zamba2]
  blocks:
    - mamba.in_proj
    - mamba.out_proj
    - linear
    - mamba_decoder.mamba.in_proj
    - mamba_decoder.mamba.out_proj
  kept: shared_transformer.feed_forward.down_proj shared_transformer.feed_forward.gate_up_proj
    shared_transformer.feed_forward.gate_up_proj_adapter_list.#.0
    shared_transformer.feed_forward.gate_up_proj_adapter_list.#.1
    shared_transformer.self_attn.k_proj shared_transformer.self_attn.linear_k_adapter_list.#.0
    shared_transformer.self_attn.linear_k_adapter_list.#.1
    shared_transformer.self_attn.linear_q_adapter_list.#.0
    shared_transformer.self_attn.linear_q_adapter_list.#.1
    shared_transformer.self_attn.linear_v_adapter_list.#.0
    shared_transformer.self_attn.linear_v_adapter_list.#.1 shared_transformer.self_attn.o_proj
    shared_transformer.self_attn.q_proj shared_transformer.self_attn.v_proj
- decoders:
    model.layers: [zaya]
  blocks:
    - self_attn.qkv_proj.q_proj self_attn.qkv_proj.k_proj self_attn.qkv_proj.v_proj_current
      self_attn.qkv_proj.v_proj_delayed
    - self_attn.o_proj
    - mlp.experts.#.gate_proj mlp.experts.#.up_proj
    - mlp.experts.#.down_proj
  kept: mlp.gate.down_proj mlp.gate.router_mlp.fc1 mlp.gate.router_mlp.fc2
    mlp.gate.router_mlp.out_proj
