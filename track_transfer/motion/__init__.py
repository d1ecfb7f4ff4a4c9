"""Optical flow, camera motion compensation, background subtraction and shot detection."""
