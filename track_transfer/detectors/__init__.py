"""Detector networks, their losses, serialization and ONNX export."""
