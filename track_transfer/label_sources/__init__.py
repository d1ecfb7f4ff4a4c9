"""Methods that produce pseudo-labels from tags and videos."""
