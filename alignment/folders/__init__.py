"""Run directories, and the results that they held before."""
