"""The demo's utterances, names and redirects. All are model-written, and the titles and people are invented."""
