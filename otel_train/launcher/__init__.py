"""`otel-train run`: starts an unmodified job, and stays out of its way."""
