"""The last good state of a training run, which is kept when a backward pass is not finite."""
