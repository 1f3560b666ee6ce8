"""Each method: its settings, and the steps that it is made of."""
