{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "headgate.metadata" (list . "server" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "headgate.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
      ports:
        - port: 8080
        - port: 8081
    - from:
        {{- .Values.networkPolicy.metricsFrom | default .Values.networkPolicy.from | toYaml | nindent 8 }}
      ports:
        - port: {{ include "headgate.metricsPort" . }}
{{- end }}
{{- /* Whoever reaches Valkey can change any count or record, so this one is not optional. */}}
{{- if .Values.valkey.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "headgate.metadata" (list . "valkey" "-valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "headgate.selector" (list . "valkey") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "headgate.selector" (list . "server") | nindent 14 }}
      ports:
        - port: 6379
{{- end }}
