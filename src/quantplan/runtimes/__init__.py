"""The engines that load a checkpoint: what each accepts, and the proof that it does."""
