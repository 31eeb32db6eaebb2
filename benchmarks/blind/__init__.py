"""The blind round: faults from public reports, written without sight of the code that explains differences."""
