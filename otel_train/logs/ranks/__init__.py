"""What the records add up to. All of it is plain data, so that it can be saved with the place in each file."""
