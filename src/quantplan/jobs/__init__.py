"""A job, the stamps that stand for what its stages read, and running a stage on it."""
