"""Import paths that patch files use. The code is in `reference` and `spec`."""
