"""Quantized checkpoints as loaders expect them on disk."""
