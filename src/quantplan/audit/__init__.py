"""Proofs about a checkpoint and its plan, made before any weight is quantized."""
