{{- if .Values.overlay -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headgate.metadata" (list . "server" "-overlay") | nindent 2 }}
data:
  overlay.yaml: |
    {{- ternary .Values.overlay (dict "overlay" .Values.overlay | toYaml) (kindIs "string" .Values.overlay) | nindent 4 }}
{{- end }}
