"""The review page, its data and its assets."""
