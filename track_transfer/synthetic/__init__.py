"""Synthetic images and videos with known boxes, for the demo and the tests."""
