"""Sources of memory and device readings. They run in the training process, so a sidecar needs no GPU."""
