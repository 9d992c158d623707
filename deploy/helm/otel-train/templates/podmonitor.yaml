{{- if .Values.podMonitor.enabled }}
{{- /* Helm's patterns are Go's, as Prometheus's are, so this fails with the cause for one that Prometheus would refuse. */}}
{{- range append (default list .Values.podMonitor.relabelings) (dict "regex" .Values.podMonitor.dropMetrics) }}
  {{- $_ := mustRegexMatch (toString (default "" .regex)) "" }}
{{- end }}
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
    matchExpressions:
      - {key: otel-train, operator: In, values: [enabled, auto]}
  {{- with .Values.podMonitor.podTargetLabels }}
  podTargetLabels: {{ toJson . }}
  {{- end }}
  podMetricsEndpoints:
    - port: otel-train
      interval: {{ .Values.podMonitor.interval }}
      # The operator adds namespace, pod and container.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        {{- range .Values.podMonitor.relabelings }}
        - {{ toJson . }}
        {{- end }}
      {{- with .Values.podMonitor.dropMetrics }}
      metricRelabelings:
        - {action: drop, sourceLabels: [__name__], regex: {{ quote . }}}
      {{- end }}
{{- end }}
