"""Choosers. Each decides something that affects only speed, and says it as data for a pass to apply."""
