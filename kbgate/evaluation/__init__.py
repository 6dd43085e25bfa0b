"""Metrics of one classifier, and comparisons of two."""
