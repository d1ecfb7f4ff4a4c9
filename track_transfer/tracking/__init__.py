"""Unsupervised object tracks."""
