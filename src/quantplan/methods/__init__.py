"""Quantization methods: tensors in, tensors out."""
