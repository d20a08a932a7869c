"""What a file or object means: its values, gaps, labels and units, whatever the storage."""
