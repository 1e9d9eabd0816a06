"""What stands behind `intent.check`, a plan's block map, and the command line."""
