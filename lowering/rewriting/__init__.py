"""What several passes and transforms build with: cutting values, and working inside a nest of loops."""
