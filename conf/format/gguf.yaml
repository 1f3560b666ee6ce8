name: gguf
loader: llama_cpp
