"""A first definition for a new architecture, from a forward pass of its tiny twin."""
