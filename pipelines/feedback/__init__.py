"""From logs to a better model and KB: rows to label, names to add, and labels to correct."""
