"""Data structures that all packages share: boxes, tensor tables and stage summaries."""
