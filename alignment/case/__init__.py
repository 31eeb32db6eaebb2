"""Case files, and the checkpoint, batches and taps that follow from one."""
