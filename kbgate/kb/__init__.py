"""The knowledge base: versioned facts in one SQLite file."""
