"""Readers and writers for images, videos, tags and annotation formats."""
