"""Sources and parts that are made from others: cut down, joined, or side by side."""
