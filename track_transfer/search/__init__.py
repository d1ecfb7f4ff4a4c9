"""Nearest neighbours and window matching."""
