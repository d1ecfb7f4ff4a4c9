"""Discriminative regions, found from tags alone."""
