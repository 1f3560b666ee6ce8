name: compressed_tensors
