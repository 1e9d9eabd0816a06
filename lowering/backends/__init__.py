"""Ways to run a program or a plan."""
