{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "headgate.metadata" (list . "server" "") | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "headgate.selector" (list . "server") | nindent 6 }}
{{- end }}
