{{- if .Values.podMonitor.enabled }}
# Not a ServiceMonitor: before Prometheus 3, discovery through endpoints misses native sidecars.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "otel-train.labelsWith" (list . .Values.operatorLabels) | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.podMonitor.namespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      otel-train: enabled
  podMetricsEndpoints:
    - port: otel-train
      interval: {{ .Values.podMonitor.interval }}
      {{- with .Values.podMonitor.dropMetrics }}
      metricRelabelings:
        - {action: drop, sourceLabels: [__name__], regex: {{ quote . }}}
      {{- end }}
{{- end }}
