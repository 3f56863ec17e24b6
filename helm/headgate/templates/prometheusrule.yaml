{{- if (.Values.prometheusRule).enabled -}}
{{- $metadata := include "headgate.metadata" (list . "server" "") | fromYaml -}}
{{- $matchers := printf "namespace=%q, job=%q" .Release.Namespace (include "headgate.name" .) -}}
{{- $matchers = (.Values.prometheusRule).selector | default $matchers -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge $metadata (dict "labels" (.Values.prometheusRule).labels) | toYaml | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "{}" (printf "{%s}" $matchers) | replace "\",}" (printf "\", %s}" $matchers) | trim | nindent 2 }}
{{- end }}
