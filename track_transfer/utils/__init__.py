"""Devices, atomic file writes, the cache, progress bars and seeding."""
