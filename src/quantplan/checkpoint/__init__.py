"""A pinned checkpoint: its files, its keys and its tensors."""
