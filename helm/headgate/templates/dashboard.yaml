{{- if .Values.dashboard.enabled -}}
{{- $metadata := include "headgate.metadata" (list . "dashboard" "-dashboard") | fromYaml -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge $metadata (dict "labels" .Values.dashboard.labels) | toYaml | nindent 2 }}
data:
  headgate.json: |
    {{- .Files.Get "dashboards/headgate.json" | trim | nindent 4 }}
{{- end }}
