"""The training job behind `otel-train demo`. It needs torch, and nothing else in the package imports it."""
