"""What a run is, in terms that the harness and its workers share. It needs only the standard library and numpy."""
