# Every shipped type reaches `stock reload`, unless it is listed here with the reason why not.
unchecked:
  Transformers has no class for it, so it is audited from headers and declared aliases, as far as `validate`, and cannot be quantized. Its key names were read from vLLM 0.36's source; no real checkpoint was seen.:
    [deepseek_v41]
  Its vision tower needs timm, which the tests do not install. Its decoder is `gemma3n_text`.:
    [gemma3n]
plan:
  Its encoder and decoder share every weight and denoise a canvas, so `validate` finds nothing to quantize.:
    [diffusion_gemma]
  Its text and image experts are stored under one numbering, which an export cannot keep. The rehearsal stops the run.:
    [ernie4_5_vl_moe]
  Text never enters its cross-attention layers, so calibration stops and asks for rules that skip their MLPs.:
    [mllama]
  Its round trip is slow on a CPU, and has not been run to the end.:
    [bailing_hybrid, inkling2_loop, inkling2_loop_text, inkling2_text, kimi_linear]
quantize:
  Stock transformers leaves its quantized experts random.:
    [aria, aria_text, ergo, gemma4, gemma4_text, gpt_oss, granitemoe, granitemoe_swa,
     granitemoehybrid, granitemoeshared, hy_v4, hy_v4_vl, inkling_mm_model, inkling_text, lara_mini,
     minimax_m3_vl_text, mistral4, muse_spark, qwen3_vl_moe, step3p7]
  Stock transformers leaves its quantized Conv1D modules random.: [gpt-sw3, gpt2, openai-gpt]
  Stock transformers raises on the export.:
    [inkling2, qianfan_ocr]
  The rehearsal finds that stock transformers cannot load the export.: [zaya]

notes:
  Its experts, most of its size, lie outside transformers' experts interface and are kept.: [dbrx]
  Its shared experts are kept.: [inkling_mm_model, inkling_text]
  The input projections of its linear attention are stored as one tensor, and are kept.: [lara_mini]
  The attention block that its layers share is kept.: [zamba, zamba2]
  Two projections of each layer are kept, because the model rescales them in place.: [rwkv]
  Its attention is made of bare parameters, and is kept.: [xlnet]
  The limit comes with its experts; the test model has them.: [gemma4, gemma4_text]
real weights:
  Tried on the real weights of HuggingFaceTB/SmolLM2-135M.: [llama]
  Tried on the real weights of openai-community/gpt2.: [gpt2]
  Tried on the real weights of ibm-granite/granite-3.1-1b-a400m-instruct.: [granitemoe]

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
