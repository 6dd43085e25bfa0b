"""The command-line interface: each command parses its options, calls a pipeline and prints the result."""
