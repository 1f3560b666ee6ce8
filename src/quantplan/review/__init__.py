"""A run as people read it: the card, the summary, the report, diffs and sweep tables."""
