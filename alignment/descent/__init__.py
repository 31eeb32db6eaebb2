"""From a module to a line of code: two sides' traces of operations, paired by value. It knows no model."""
