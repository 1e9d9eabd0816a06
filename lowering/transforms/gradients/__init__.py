"""Derivatives of logical programs, which are logical programs too."""
