"""The specification, shipped as data."""
