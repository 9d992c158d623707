"""Turns rank files into OpenTelemetry metrics, and serves them to Prometheus and OTLP."""

from otel_train.export.producer import TrainingMetricProducer

__all__ = ["TrainingMetricProducer"]
