"""The values that a quantized weight may take, and the codes that stand for them."""
