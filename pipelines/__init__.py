"""Whole jobs as functions: the Python twin of each command."""
