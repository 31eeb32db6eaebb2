"""Following a training loop that is not ours. Runs inside it: standard library, numpy and its framework only."""
