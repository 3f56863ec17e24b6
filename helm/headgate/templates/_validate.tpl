{{/* Refuses values that are valid one by one but not together. */}}
{{- define "headgate.validate" -}}
{{- $store := include "headgate.store" . }}
{{- $most := ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- if and (eq $store "memory") (gt $most 1) }}
  {{- fail (printf "%d replicas on the memory store would each allow the whole limit: set store.url or valkey.enabled" $most) }}
{{- end }}
{{- if and .Values.valkey.enabled .Values.store.url }}
  {{- fail "set store.url or valkey.enabled, not both" }}
{{- end }}
{{- if regexMatch "://[^/@]*:.*@" $store }}
  {{- fail "store.url holds a password: put it in a Secret, and name that in store.passwordSecret" }}
{{- end }}
{{- if and .Values.store.tls.secret (not (regexMatch "^(rediss|valkeys)" $store)) }}
  {{- fail "store.tls.secret needs a store.url that uses TLS, such as rediss://host:6379" }}
{{- end }}
{{- if and .Values.store.tls.clientCertificate (not .Values.store.tls.secret) }}
  {{- fail "store.tls.clientCertificate needs store.tls.secret" }}
{{- end }}
{{- if and .Values.grpcTls.requireClientCertificate (not .Values.grpcTls.secret) }}
  {{- fail "grpcTls.requireClientCertificate needs grpcTls.secret" }}
{{- end }}
{{- if and .Values.rules .Values.existingRulesConfigMap }}
  {{- fail "set rules or existingRulesConfigMap, not both" }}
{{- end }}
{{- if and .Values.autoscaling.enabled (gt (int .Values.autoscaling.minReplicas) $most) }}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- range $name, $_ := include "headgate.env" . | fromYaml }}
  {{- if hasKey $.Values.env $name }}
    {{- fail (printf "env.%s is set by the chart: remove it, and see values.yaml" $name) }}
  {{- end }}
{{- end }}
{{- end }}
