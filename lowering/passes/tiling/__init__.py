"""The passes that apply a schedule: what is cut into which pieces, what is stored, and what goes on the grid."""
