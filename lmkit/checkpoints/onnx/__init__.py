"""Exports encoders to ONNX."""
