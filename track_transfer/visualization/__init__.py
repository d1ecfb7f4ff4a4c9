"""Rendering of detections on images."""
