"""Dictionary matching of KB names in text."""
