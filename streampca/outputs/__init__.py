"""Results on their way out: as rows in memory or in files, with labels, or as text."""
