"""Backbones and their feature maps."""
