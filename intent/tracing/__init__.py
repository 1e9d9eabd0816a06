"""Runs a kernel's Python on symbolic values, and records the logical program."""
