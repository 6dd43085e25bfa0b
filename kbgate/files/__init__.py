"""Readers and writers of user files: tables, name lists and labelled corpora."""
