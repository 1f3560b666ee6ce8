"""The 4-bit float. Readers of checkpoints need it too, so it stands apart from the grids."""

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES))
"""The value of each code. Bit 3 is the sign."""
