"""The state directory: one file per rank, written by the rank and read by the exporter."""
