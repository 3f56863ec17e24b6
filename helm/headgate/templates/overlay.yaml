{{- if .Values.overlay -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headgate.metadata" (list . "server" "-overlay") | nindent 2 }}
data:
  overlay.yaml: |
    {{- dict "overlay" .Values.overlay | toYaml | nindent 4 }}
{{- end }}
