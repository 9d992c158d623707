"""Turns what unmodified trainers write into the same metrics as `Run`. docs/logs.md describes the stages."""
