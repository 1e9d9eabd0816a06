"""Rewrites from program to program. `pipeline` lists them in order."""
