"""Batch annotation of files."""
