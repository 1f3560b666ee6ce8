name: compressed_tensors
loader: transformers
