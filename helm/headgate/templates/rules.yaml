{{- if not .Values.existingRulesConfigMap -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headgate.metadata" (list . "server" "-rules") | nindent 2 }}
data:
  {{- range $file, $rules := .Values.rules }}
  {{ quote $file }}: |
    {{- ternary $rules (toYaml $rules) (kindIs "string" $rules) | nindent 4 }}
  {{- else }} {}
  {{- end }}
{{- end }}
