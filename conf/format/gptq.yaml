name: gptq
