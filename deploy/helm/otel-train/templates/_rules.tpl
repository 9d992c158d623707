{{/* This file does what values.py and tuning.py do in otel_train/rules. A test holds both to one result. */}}

{{/* Takes the root context and a template's name. */}}
{{- define "otel-train.ruleTemplate" -}}
{{ (first .).Files.Get (printf "files/rules/%s.yml" (last .)) | required "The chart's files are symbolic links: install it from a whole clone." }}
{{- end }}

{{/* Takes a value's path, the names that it has, and the names that it may have. */}}
{{- define "otel-train.requireKnown" -}}
{{- range $name := index . 1 -}}
  {{- if not (has $name (last $)) -}}
    {{- fail (printf "%s has the unknown name %v. The names are %s." (first $) $name (last $ | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Takes the root context, and fails for what values.schema.json cannot know or cannot explain. */}}
{{- define "otel-train.checkAlerts" -}}
{{- $alerts := .Values.alerts -}}
{{- $known := dict -}}
{{- range (include "otel-train.ruleTemplate" (list . "prometheus") | fromYaml).groups -}}
  {{- range .rules -}}
    {{- if .alert }}{{ $_ := append (get $known .alert | default list) .labels.severity | set $known .alert }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- include "otel-train.requireKnown" (list "alerts.disabled" $alerts.disabled (keys $known)) -}}
{{- range $name, $change := $alerts.severities -}}
  {{- include "otel-train.requireKnown" (list "alerts.severities" (list $name) (keys $known)) -}}
  {{- if kindIs "map" $change -}}
    {{- include "otel-train.requireKnown" (list (print "alerts.severities." $name) (keys $change) (get $known $name)) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $_ := $alerts.labels -}}
  {{- if or (hasPrefix "__" $name) (not (regexMatch `^[A-Za-z_]\w*$` $name)) -}}
    {{- fail (printf "A name in alerts.labels must be a label name of Prometheus, such as cost_center, not %s." $name) -}}
  {{- end -}}
  {{- if splitList " " "alertname default_severity instance namespace node pod rank reason run run_id severity" | has $name -}}
    {{- fail (printf "alerts.labels cannot set %s, which the alerts set themselves." $name) -}}
  {{- end -}}
{{- end -}}
{{- $targetLabels := default list .Values.podMonitor.podTargetLabels -}}
{{- range .Values.podMonitor.relabelings }}{{ $targetLabels = append $targetLabels (default "" .targetLabel) }}{{ end -}}
{{- range $targetLabels -}}
  {{- $name := regexReplaceAll `\W` . "_" -}}
  {{- if has $name (list "run" "run_id" "rank") -}}
    {{- fail (printf "podMonitor cannot give targets the label %s, which would replace the ranks' own. Copy it to another name with podMonitor.relabelings." $name) -}}
  {{- end -}}
  {{- if kindIs "string" (index (default dict $alerts.labels) $name) -}}
    {{- fail (printf "alerts.labels cannot set %s, which podMonitor gives to each target." $name) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Takes text, and gives a Go template for it. Both engines expand {{ in a label, and Grafana also expands $. */}}
{{- define "otel-train.literal" -}}
{{- if or (contains "{{" .) (contains "$" .) -}}
{{ replace `\` `\\` . | replace `"` `\"` | replace "\n" `\n` | replace "$" `\x24` | printf `{{ "%s" }}` }}
{{- else -}}
{{ . }}
{{- end -}}
{{- end }}

{{/* Takes the values under `alerts`, an alert's name and one of its rules, and changes that rule. */}}
{{- define "otel-train.tuneAlert" -}}
{{- $alerts := first . -}}
{{- $labels := (last .).labels -}}
{{- $severity := get (default dict $alerts.severities) (index . 1) -}}
{{- if kindIs "map" $severity }}{{ $severity = get $severity $labels.severity }}{{ end -}}
{{- if and $severity (ne $severity $labels.severity) -}}
  {{- /* Two rules of one alert must differ in a label, or each would resolve what the other has fired. */ -}}
  {{- $_ := set $labels "default_severity" $labels.severity -}}
  {{- $_ = set $labels "severity" $severity -}}
{{- end -}}
{{- range $name, $text := $alerts.labels -}}
  {{- if kindIs "string" $text }}{{ $_ := include "otel-train.literal" $text | set $labels $name }}{{ end -}}
{{- end -}}
{{- $annotations := (last .).annotations -}}
{{- with $alerts.runbookUrl -}}
  {{- $_ := splitList "#" $annotations.runbook_url | last | printf "%s#%s" . | set $annotations "runbook_url" -}}
{{- end -}}
{{- if and $alerts.grafanaUrl $annotations.dashboard_url -}}
  {{- $_ := print (trimSuffix "/" $alerts.grafanaUrl) $annotations.dashboard_url | set $annotations "dashboard_url" -}}
{{- end -}}
{{- end }}

{{/* Takes the root context and an engine. Gives, in JSON, its `groups` and the `disabled` rules that were in them. */}}
{{- define "otel-train.rules" -}}
{{- $alerts := (first .).Values.alerts -}}
{{- include "otel-train.checkAlerts" (first .) -}}
{{- $groups := list -}}
{{- $disabled := list -}}
{{- range $group := (include "otel-train.filled" . | fromYaml).groups -}}
  {{- $rules := list -}}
  {{- range $rule := $group.rules -}}
    {{- /* In Grafana an alert's name is its title's first word. A recording rule has neither. */ -}}
    {{- $name := coalesce $rule.alert $rule.title | default "" | splitList " " | first -}}
    {{- if has $name (default list $alerts.disabled) -}}
      {{- $disabled = append $disabled $rule -}}
    {{- else -}}
      {{- if $name }}{{ include "otel-train.tuneAlert" (list $alerts $name $rule) }}{{ end -}}
      {{- $rules = append $rules $rule -}}
    {{- end -}}
  {{- end -}}
  {{- if $rules }}{{ $groups = set $group "rules" $rules | append $groups }}{{ end -}}
{{- end -}}
{{ dict "groups" $groups "disabled" $disabled | toJson }}
{{- end }}
