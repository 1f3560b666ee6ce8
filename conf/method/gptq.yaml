name: gptq
damping: 0.01
