"""What a plan would do: the blocks that it runs and skips, and its arithmetic."""
