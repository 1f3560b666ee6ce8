# yaml-language-server: $schema=../src/quantplan/plan/definition.schema.json
# Encoders, and halves of encoder-decoders, that transformers can run as causal models.
---
model_types: [bert]
shared_input_verified_model_types: [bert]
pre_lm_head_norm_module: cls.predictions.transform.LayerNorm
outside:
  [bert.embeddings.word_embeddings:embedding, bert.embeddings.position_embeddings,
   bert.embeddings.token_type_embeddings, bert.embeddings.LayerNorm, cls.predictions.bias,
   cls.predictions.transform.dense, cls.predictions.decoder:head]
module_tree:
  - bert
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
# Cross-attention never runs on text alone, and is kept.
model_types: [bart, blenderbot-small, mvp, plbart]
shared_input_verified_model_types: [bart, blenderbot-small, mvp, plbart]
outside:
  [model.decoder.embed_tokens:embedding, model.decoder.embed_positions,
   model.decoder.layernorm_embedding, lm_head:head]
module_tree:
  - model
  - decoder
  - layers
  - "#"
  - self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, out_proj:1:o]
    self_attn_layer_norm: self_attn_layer_norm:!:norm
    fc1: fc1:0:up
    fc2: fc2:0:down
    final_layer_norm: final_layer_norm:!:norm
    encoder_attn: [k_proj:!, v_proj:!, q_proj:!, out_proj:!]
    encoder_attn_layer_norm: encoder_attn_layer_norm:!
---
model_types: [modernbert-decoder]
shared_input_verified_model_types: [modernbert-decoder]
pre_lm_head_norm_module: lm_head.norm
outside:
  [model.embeddings.tok_embeddings:embedding, model.embeddings.norm, model.final_norm,
   lm_head.dense, decoder:head]
module_tree:
  - model
  - layers
  - "#"
  - attn_norm: attn_norm:!:norm
    attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, Wo:1:o]
    mlp_norm: mlp_norm:!:norm
    mlp: [Wi:0:gate:up, Wo:1:down]
---
model_types: [xlnet]
outside: [transformer.mask_emb, transformer.word_embedding:embedding, lm_loss:head]
module_tree:
  - transformer
  - layer
  - "#"
  - rel_attn:
      [layer_norm:!, q:!, k:!, v:!, o:!, r:!, r_r_bias:!, r_s_bias:!, r_w_bias:!, seg_embed:!]
    ff: [layer_1:0:up, layer_2:1:down, layer_norm:!]
---
model_types: [megatron-bert]
shared_input_verified_model_types: [megatron-bert]
extends: bert
remove: [bert.embeddings.LayerNorm]
replace:
  attention: [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o, ln:!]
  output: [dense:0:down]
add:
  attention: []
  ln: ln:!:norm
outside: [bert.encoder.ln]
---
model_types: [git]
shared_input_verified_model_types: [git]
outside:
  [git.embeddings.word_embeddings:embedding, git.embeddings.position_embeddings,
   git.embeddings.LayerNorm, git.image_encoder:subtree, git.visual_projection:subtree,
   git.img_temporal_embedding, output:head]
module_tree:
  - git
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [bert-generation]
shared_input_verified_model_types: [bert-generation]
outside:
  [bert.embeddings.word_embeddings:embedding, bert.embeddings.position_embeddings,
   bert.embeddings.LayerNorm, lm_head.bias, lm_head.decoder:head]
module_tree:
  - bert
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [big_bird]
shared_input_verified_model_types: [big_bird]
extends: bert
outside: [bert.pooler]
---
model_types: [ernie]
shared_input_verified_model_types: [ernie]
pre_lm_head_norm_module: cls.predictions.transform.LayerNorm
outside:
  [ernie.embeddings.word_embeddings:embedding, ernie.embeddings.position_embeddings,
   ernie.embeddings.token_type_embeddings, ernie.embeddings.LayerNorm,
   ernie.embeddings.task_type_embeddings, cls.predictions.bias, cls.predictions.transform.dense,
   cls.predictions.decoder:head]
module_tree:
  - ernie
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [camembert, roberta, xlm-roberta]
shared_input_verified_model_types: [camembert, roberta, xlm-roberta]
pre_lm_head_norm_module: lm_head.layer_norm
outside:
  [lm_head.bias, lm_head.dense, lm_head.decoder:head, roberta.embeddings.word_embeddings:embedding,
   roberta.embeddings.token_type_embeddings, roberta.embeddings.LayerNorm,
   roberta.embeddings.position_embeddings]
module_tree:
  - roberta
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [electra]
shared_input_verified_model_types: [electra]
pre_lm_head_norm_module: generator_predictions.LayerNorm
outside:
  [electra.embeddings.word_embeddings:embedding, electra.embeddings.position_embeddings,
   electra.embeddings.token_type_embeddings, electra.embeddings.LayerNorm,
   electra.embeddings_project, generator_predictions.dense, generator_lm_head:head]
module_tree:
  - electra
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [rembert]
shared_input_verified_model_types: [rembert]
pre_lm_head_norm_module: cls.predictions.LayerNorm
outside:
  [rembert.embeddings.word_embeddings:embedding, rembert.embeddings.position_embeddings,
   rembert.embeddings.token_type_embeddings, rembert.embeddings.LayerNorm,
   rembert.encoder.embedding_hidden_mapping_in, cls.predictions.dense, cls.predictions.decoder:head]
module_tree:
  - rembert
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [roc_bert]
shared_input_verified_model_types: [roc_bert]
pre_lm_head_norm_module: cls.predictions.transform.LayerNorm
outside:
  [roc_bert.embeddings.word_embeddings:embedding, roc_bert.embeddings.pronunciation_embed,
   roc_bert.embeddings.shape_embed, roc_bert.embeddings.position_embeddings,
   roc_bert.embeddings.token_type_embeddings, roc_bert.embeddings.map_inputs_layer,
   roc_bert.embeddings.LayerNorm, cls.predictions.bias, cls.predictions.transform.dense,
   cls.predictions.decoder:head]
module_tree:
  - roc_bert
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [roformer]
shared_input_verified_model_types: [roformer]
pre_lm_head_norm_module: cls.predictions.transform.LayerNorm
outside:
  [roformer.embeddings.word_embeddings:embedding, roformer.embeddings.token_type_embeddings,
   roformer.embeddings.LayerNorm, roformer.embeddings_project, roformer.encoder.embed_positions,
   cls.predictions.bias, cls.predictions.transform.dense, cls.predictions.decoder:head]
module_tree:
  - roformer
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [data2vec-text]
shared_input_verified_model_types: [data2vec-text]
pre_lm_head_norm_module: lm_head.layer_norm
outside:
  [data2vec_text.embeddings.word_embeddings:embedding,
   data2vec_text.embeddings.token_type_embeddings, data2vec_text.embeddings.LayerNorm,
   data2vec_text.embeddings.position_embeddings, lm_head.bias, lm_head.dense, lm_head.decoder:head]
module_tree:
  - data2vec_text
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       output.LayerNorm:!]
    intermediate: [dense:0:up]
    output: [dense:0:down, LayerNorm:!]
---
model_types: [roberta-prelayernorm]
shared_input_verified_model_types: [roberta-prelayernorm]
pre_lm_head_norm_module: lm_head.layer_norm
outside:
  [roberta_prelayernorm.embeddings.word_embeddings:embedding,
   roberta_prelayernorm.embeddings.token_type_embeddings, roberta_prelayernorm.embeddings.LayerNorm,
   roberta_prelayernorm.embeddings.position_embeddings, roberta_prelayernorm.LayerNorm,
   lm_head.bias, lm_head.dense, lm_head.decoder:head]
module_tree:
  - roberta_prelayernorm
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o, LayerNorm:!]
    intermediate: [dense:0:up, LayerNorm:!]
    output: [dense:0:down]
---
model_types: [xlm-roberta-xl]
shared_input_verified_model_types: [xlm-roberta-xl]
pre_lm_head_norm_module: lm_head.layer_norm
outside:
  [roberta.embeddings.word_embeddings:embedding, roberta.embeddings.token_type_embeddings,
   roberta.embeddings.position_embeddings, roberta.encoder.LayerNorm, lm_head.bias, lm_head.dense,
   lm_head.decoder:head]
module_tree:
  - roberta
  - encoder
  - layer
  - "#"
  - attention:
      [self.query:0:q:in=x, self.key:0:k:in=x, self.value:0:v:in=x, output.dense:1:o,
       self_attn_layer_norm:!]
    LayerNorm: LayerNorm:!:norm
    intermediate: [dense:0:up]
    output: [dense:0:down]
---
model_types: [bigbird_pegasus]
shared_input_verified_model_types: [bigbird_pegasus]
extends: blenderbot
pre_lm_head_norm_module: model.decoder.layernorm_embedding
---
model_types: [blenderbot, pegasus]
shared_input_verified_model_types: [blenderbot, pegasus]
pre_lm_head_norm_module: model.decoder.layer_norm
outside: [model.decoder.embed_tokens:embedding, model.decoder.embed_positions, lm_head:head]
module_tree:
  - model
  - decoder
  - layers
  - "#"
  - self_attn_layer_norm: self_attn_layer_norm:!:norm
    self_attn: [q_proj:0:q:in=x, k_proj:0:k:in=x, v_proj:0:v:in=x, out_proj:1:o]
    final_layer_norm: final_layer_norm:!:norm
    fc1: fc1:0:up
    fc2: fc2:0:down
    encoder_attn: [k_proj:!, v_proj:!, q_proj:!, out_proj:!]
    encoder_attn_layer_norm: encoder_attn_layer_norm:!
---
model_types: [marian]
shared_input_verified_model_types: [marian]
extends: bart
remove: [model.decoder.layernorm_embedding]
---
model_types: [mbart]
shared_input_verified_model_types: [mbart]
extends: blenderbot
outside: [model.decoder.layernorm_embedding]
---
model_types: [trocr]
shared_input_verified_model_types: [trocr]
extends: bart
outside: [output_projection:head]
---
model_types: [whisper]
shared_input_verified_model_types: [whisper]
extends: blenderbot
outside: [proj_out:head]
