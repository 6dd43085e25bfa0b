"""The torch modules, with their export and inference. In every mask, True marks a token and False marks padding."""
