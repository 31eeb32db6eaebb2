"""`align audit`: each side held against itself, in float64."""
