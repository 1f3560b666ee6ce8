"""Edits to a model's weights that keep its function."""
