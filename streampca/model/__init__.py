"""A fitted model: its results, how it is fitted, continued and merged, and its files."""
