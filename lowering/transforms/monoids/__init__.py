"""Deriving folds from reductions that depend on each other along one axis. `derive.py` is the way in."""
