"""How names sound in Chinese and Japanese, and how recognizers get them wrong. Dictionaries load on first use."""

from kbgate.text.phonetics.misrecognition import misrecognize

__all__ = ["misrecognize"]
