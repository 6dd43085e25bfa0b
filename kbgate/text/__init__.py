"""Text processing that is independent of any knowledge base or model."""
