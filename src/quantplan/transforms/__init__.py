"""Work on a whole layer or model: edits that keep its function, and the training of scales."""
