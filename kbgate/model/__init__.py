"""Saved models and inference. torch is imported only when a network cannot run in ONNX Runtime."""
