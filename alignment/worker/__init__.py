"""The program that each rank of a backend runs: a driver, with a capture attached to it from outside."""
