name: gptq
rotate: false
damping: 0.05
