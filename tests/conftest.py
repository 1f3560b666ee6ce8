import os

# Tests run side by side on tiny tensors, where threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
