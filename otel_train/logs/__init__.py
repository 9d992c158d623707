"""Turns what unmodified trainers write into the same metrics as `Run`. See docs/logs.md."""
