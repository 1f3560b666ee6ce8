name: gptq
loader: transformers
