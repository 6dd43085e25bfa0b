"""The built-in source kinds. ``registry`` imports each module on first use."""
