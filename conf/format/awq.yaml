name: awq
loader: transformers
