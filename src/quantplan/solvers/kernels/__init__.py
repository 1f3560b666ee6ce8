"""The two inner loops of the solver, once for each kind of device."""
