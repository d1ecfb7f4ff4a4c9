"""Components that only the published recipes use."""
