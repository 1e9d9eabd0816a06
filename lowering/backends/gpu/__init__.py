"""The GPU back end, and its emitters."""
