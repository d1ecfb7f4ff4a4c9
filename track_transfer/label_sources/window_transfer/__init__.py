"""Box transfer from tracked video frames to matching image regions, with Hough voting."""
