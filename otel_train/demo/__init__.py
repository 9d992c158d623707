"""The training job behind `otel-train demo`. Its ranks need torch."""
