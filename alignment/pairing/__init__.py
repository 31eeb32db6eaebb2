"""Which tensor of one model is which tensor of another. It needs only the standard library and numpy."""
