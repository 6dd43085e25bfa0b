"""Matching by sound and by edit distance: signatures retrieve candidates, and a likelihood ratio scores them."""
