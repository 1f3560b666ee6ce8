"""The model's own forward pass, paused wherever a module is to be solved."""
