"""How far a quantized checkpoint is from its source."""
