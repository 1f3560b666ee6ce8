import os

# Tests run side by side on tiny tensors, where threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """The long runs through DVC go first, so that the short tests even out the workers."""
    items.sort(key=lambda item: item.path.parent.name != "pipeline")
