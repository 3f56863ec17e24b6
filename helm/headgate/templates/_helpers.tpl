{{/* 54 characters leave room for the longest suffix, "-headless", in a Service's name. */}}
{{- define "headgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-headgate" .Release.Name) (contains "headgate" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list ROOT COMPONENT). */}}
{{- define "headgate.selector" -}}
app.kubernetes.io/name: headgate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list ROOT COMPONENT). */}}
{{- define "headgate.labels" -}}
{{- $root := first . -}}
{{ include "headgate.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes (list ROOT COMPONENT SUFFIX). */}}
{{- define "headgate.metadata" -}}
name: {{ include "headgate.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "headgate.labels" (initial .) | nindent 2 }}
{{- end }}

{{- define "headgate.containerSecurityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- define "headgate.store" -}}
{{- if .Values.valkey.enabled -}}
valkey://{{ include "headgate.name" . }}-valkey:6379
{{- else -}}
{{ .Values.store.url | default "memory" }}
{{- end -}}
{{- end }}

{{/* The variables that the chart sets, as a YAML mapping. */}}
{{- define "headgate.env" -}}
PORT: 8080
GRPC_PORT: 8081
HEADGATE_RULES: /etc/headgate/rules
HEADGATE_STORE: {{ include "headgate.store" . | quote }}
HEADGATE_ON_STORE_FAILURE: {{ .Values.store.onFailure }}
HEADGATE_LOCAL_REPLICAS: {{ ternary .Values.autoscaling.minReplicas .Values.replicas .Values.autoscaling.enabled | max 1 }}
HEADGATE_DRAIN_DELAY: {{ int .Values.drain.delaySeconds }}s
HEADGATE_DRAIN_TIMEOUT: {{ int .Values.drain.timeoutSeconds }}s
{{- if .Values.overlay }}
HEADGATE_OVERLAY: /etc/headgate/overlay/overlay.yaml
{{- end }}
{{- with .Values.trustedProxies }}
HEADGATE_TRUSTED_PROXIES: {{ join "," . | quote }}
{{- end }}
{{- if .Values.adminTokenSecret.name }}
HEADGATE_ADMIN_TOKEN_FILE: /etc/headgate/admin-token/{{ .Values.adminTokenSecret.key }}
{{- end }}
{{- if .Values.store.passwordSecret.name }}
HEADGATE_STORE_PASSWORD_FILE: /etc/headgate/store-password/{{ .Values.store.passwordSecret.key }}
{{- end }}
{{- if .Values.store.tls.secret }}
REDIS_TLS_CACERT: /etc/headgate/store-tls/ca.crt
{{- end }}
{{- if .Values.store.tls.clientCertificate }}
REDIS_TLS_CLIENT_CERT: /etc/headgate/store-tls/tls.crt
REDIS_TLS_CLIENT_KEY: /etc/headgate/store-tls/tls.key
{{- end }}
{{- if .Values.grpcTls.secret }}
GRPC_SERVER_USE_TLS: true
GRPC_SERVER_TLS_CERT: /etc/headgate/grpc-tls/tls.crt
GRPC_SERVER_TLS_KEY: /etc/headgate/grpc-tls/tls.key
{{- end }}
{{- if .Values.grpcTls.requireClientCertificate }}
GRPC_CLIENT_TLS_CACERT: /etc/headgate/grpc-tls/ca.crt
{{- end }}
{{- end }}

{{/* The pod's volumes by name, as a YAML mapping. Each is mounted at /etc/headgate/NAME. */}}
{{- define "headgate.volumes" -}}
rules:
  configMap: {name: {{ .Values.existingRulesConfigMap | default (printf "%s-rules" (include "headgate.name" .)) | quote }}}
{{- if .Values.overlay }}
overlay:
  configMap: {name: {{ include "headgate.name" . }}-overlay}
{{- end }}
{{- range $volume, $secret := dict "admin-token" .Values.adminTokenSecret "store-password" .Values.store.passwordSecret }}
{{- if $secret.name }}
{{ $volume }}:
  secret:
    secretName: {{ $secret.name | quote }}
    items: [{key: {{ quote $secret.key }}, path: {{ quote $secret.key }}}]
{{- end }}
{{- end }}
{{- range $volume, $tls := dict "grpc-tls" .Values.grpcTls "store-tls" .Values.store.tls }}
{{- if $tls.secret }}
{{ $volume }}:
  secret: {secretName: {{ quote $tls.secret }}}
{{- end }}
{{- end }}
{{- end }}

{{/* The fields of a pod that Headgate and Valkey share. */}}
{{- define "headgate.placement" -}}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}
