"""Name sources. Each source kind yields facts and never accesses a knowledge base."""
