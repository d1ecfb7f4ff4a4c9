"""Fusion of the label sources, user corrections and stored evidence."""
