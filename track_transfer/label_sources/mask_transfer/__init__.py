"""Instance masks from per-class token classifiers."""
