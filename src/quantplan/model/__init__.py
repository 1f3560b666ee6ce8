"""The adapter to transformers: the only code that touches its internals."""
