# Every shipped type reaches `stock reload`, unless it is listed here with the reason why not.
unchecked:
  Transformers has no class for it, so it is audited from headers and declared aliases, as far as `validate`, and cannot be quantized. Its key names were read from vLLM 0.36's source; no real checkpoint was seen.:
    [deepseek_v41]
  Its vision tower needs timm and torchvision, which the tests do not install, and the tiny twin cannot shrink a timm model. Its decoder is `gemma3n_text`.:
    [gemma3n]
plan:
  Its encoder and decoder share every weight, and it denoises a canvas instead of predicting the next token, so nothing is quantized.:
    [diffusion_gemma]
quantize:
  Stock transformers leaves its quantized experts random.:
    [aria, aria_text, ergo, gemma4, gemma4_text, gpt_oss, granitemoe, granitemoe_swa,
     granitemoehybrid, granitemoeshared, hy_v4, hy_v4_vl, inkling_mm_model, inkling_text, lara_mini,
     minimax_m3_vl_text, mistral4, muse_spark, qwen3_vl_moe, step3p7, zaya]
  Stock transformers leaves its quantized Conv1D modules random.: [gpt-sw3, gpt2, openai-gpt]
  Stock transformers raises on the export.:
    [ernie4_5_vl_moe, inkling2, inkling2_loop, inkling2_loop_text, inkling2_text, qianfan_ocr]

# A type is here exactly if more than 5% of the weights of its decoder layers stay floats.
kept:
  Its experts, most of its size, lie outside transformers' experts interface and are kept.: [dbrx]
  Its cross-attention, a quarter of each layer, never runs on text alone and is kept.:
    [bart, bigbird_pegasus, blenderbot, blenderbot-small, marian, mbart, mvp, pegasus, plbart,
     trocr, whisper]
  Its hyper-connections, a tenth of each layer, are kept.: [qwen4, qwen4_text]
  Its hyper-connections are kept, and so are the n-gram tables that `ple_layer_ids` adds.:
    [qwen4_exp, qwen4_exp_text, qwen4_moe, qwen4_moe_text]
  Two projections, over a third of each layer, are kept because the model rescales them in place.:
    [rwkv]
  Its attention, over a third of each layer, is made of bare parameters and is kept.: [xlnet]
  The attention block that its layers share is kept.: [zamba, zamba2]

notes:
  Its shared experts are kept.: [inkling_mm_model, inkling_text]
  The input projections of its linear attention are stored as one tensor, and are kept.: [lara_mini]
  Only its default `weight_mode` is declared, since transformers cannot initialize the fused one.:
    [xlstm]
  The limit comes with its experts; the test model has them.: [gemma4, gemma4_text]
  Text never enters its cross-attention layers, so their attention is kept and their MLPs are rounded without calibration.:
    [mllama]
  Its image experts get no tokens from text, so they are solved without inputs of their own.:
    [ernie4_5_vl_moe]
  Tried on the real weights of HuggingFaceTB/SmolLM2-135M.: [llama]
  Tried on the real weights of openai-community/gpt2.: [gpt2]
  Tried on the real weights of ibm-granite/granite-3.1-1b-a400m-instruct.: [granitemoe]

# Types for which `draft` alone does not meet the contract.
not drafted:
  Its values also set the attention mask, so the draft's role `v` is too simple. Remove that tag.:
    [doge]
  One stored tensor holds wide and narrow projections, and the draft quantizes only the wide ones. `validate` names them.:
    [lara_mini]

left out:
  It does not run on text alone.:
    [blip, blip-2, idefics, instructblip, instructblipvideo, kosmos-2, pi0, pi05, pix2struct,
     pp_formulanet, udop, vision-encoder-decoder]
  An encoder-decoder, whose logits are not those of its input tokens.: [florence2, t5gemma2]
  It predicts audio codebooks.: [musicgen, musicgen_melody]
  It predicts several tokens at each position, from streams of its own.: [prophetnet]
  It is a classifier, stored under other names than the class that transformers maps it to.:
    [shieldgemma2]
  The auto classes of transformers do not resolve its config.: [evolla]
  A draft model, which runs on the cache of a larger one.:
    [gemma4_assistant, gemma4_unified_assistant]
  Its vision tower needs timm, which the tests do not install.: [fast_vlm, perception_lm]
  Its four stacks have widths that the tiny twin does not keep consistent.: [blt]
  Nearly all its matrices are experts outside transformers' experts interface.: [jetmoe]
  Its reversible layers hide their data flow from the contract's checks.: [reformer]
  It keeps attention and MLPs in separate lists, so it has no decoder layers.: [xlm]
  Its modules are named after each checkpoint's languages. Draft a definition for yours.: [xmod]
