"""What outlives a job: writing a run's record, sharing it between nodes, and reading it. docs/records.md has more."""
