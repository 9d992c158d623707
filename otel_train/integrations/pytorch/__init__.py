"""Hooks in PyTorch that find a training loop's steps and figures, for a script that records none."""
