"""Many forward passes through a model of which one layer at a time is in memory."""
