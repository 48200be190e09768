"""Compiles Plans and launches them. Nothing else in the package talks to NVRTC or the driver."""
