{{- if .Values.grafana.dashboards }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "otel-train.labelsWith" (list $ $.Values.grafana.dashboardLabels) | nindent 4 }}
data:
  {{- /* Grafana's loader puts the files of all charts in one folder. */}}
  otel-train-{{ base $path }}: | {{- $.Files.Get $path | nindent 4 }}
{{- end }}
{{- end }}
{{- if eq .Values.alerts.engine "grafana" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-alerts
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "otel-train.labelsWith" (list . .Values.grafana.alertLabels) | nindent 4 }}
data:
  {{- $source := printf "datasourceUid: %q" .Values.grafana.dataSourceUid }}
  {{- $alerts := include "otel-train.withRunbookUrl" (list . "files/grafana-alerts.yml") }}
  otel-train.yaml: | {{- $alerts | replace "datasourceUid: prometheus" $source | nindent 4 }}
{{- end }}
