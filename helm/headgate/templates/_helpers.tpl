{{/*
`helm upgrade --reuse-values` leaves out the defaults of newer values. The templates read those as (.Values.a).b,
which is empty if `a` is absent.
*/}}

{{- define "headgate.appName" -}}
{{ .Values.nameOverride | default "headgate" }}
{{- end }}

{{/*
A Service's name must start with a letter and have no dot, which a release's name need not.
54 characters leave room for the longest suffix, "-headless".
*/}}
{{- define "headgate.name" -}}
{{- $app := include "headgate.appName" . -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $app) (contains $app .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name -}}
  {{- $name = printf "headgate-%s" $name -}}
{{- end -}}
{{- regexReplaceAll "-+$" (trunc 54 $name) "" -}}
{{- end }}

{{- define "headgate.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Takes (list ROOT COMPONENT). */}}
{{- define "headgate.selector" -}}
app.kubernetes.io/name: {{ include "headgate.appName" (first .) | quote }}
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
name: {{ print (include "headgate.name" (first .)) (last .) | quote }}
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
{{- else if (.Values.persistence).enabled -}}
sqlite:/var/lib/headgate/headgate.db
{{- else -}}
{{ .Values.store.url | default "memory" }}
{{- end -}}
{{- end }}

{{/* Says "true" unless the volume is turned off, so that values which do not mention it get one. */}}
{{- define "headgate.valkeyHasVolume" -}}
{{- if dig "persistence" "enabled" true .Values.valkey }}true{{ end }}
{{- end }}

{{/* Takes (list ROOT HAS_VOLUME). A new volume belongs to root, and fsGroup lets the pod write to it. */}}
{{- define "headgate.podSecurityContext" -}}
{{- $context := deepCopy ((first .).Values.podSecurityContext | default dict) }}
{{- if and (last .) $context.runAsGroup }}
  {{- $context = merge $context (dict "fsGroup" $context.runAsGroup) }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* The webhook's Secret, as a YAML mapping. */}}
{{- define "headgate.webhookSecret" -}}
name: {{ ((.Values.webhook).secret).name | default "" | quote }}
key: {{ ((.Values.webhook).secret).key | default "secret" | quote }}
{{- end }}

{{- define "headgate.metricsAddress" -}}
{{ (.Values.env).PROMETHEUS_ADDR | default ":9090" }}
{{- end }}

{{- define "headgate.metricsPort" -}}
{{ include "headgate.metricsAddress" . | splitList ":" | last }}
{{- end }}

{{/* The variables that the chart sets unless `env` does, as a YAML mapping. */}}
{{- define "headgate.defaultEnv" -}}
PROMETHEUS_ADDR: {{ include "headgate.metricsAddress" . | quote }}
{{- if .Values.teamRulesConfigMaps }}
HEADGATE_ISOLATE_DOMAINS: true
{{- end }}
{{- end }}

{{/* The variables that only the chart may set, as a YAML mapping. */}}
{{- define "headgate.env" -}}
PORT: 8080
GRPC_PORT: 8081
HEADGATE_RULES: /etc/headgate/rules
HEADGATE_STORE: {{ include "headgate.store" . | quote }}
HEADGATE_ON_STORE_FAILURE: {{ .Values.store.onFailure }}
HEADGATE_LOCAL_REPLICAS: {{ ternary .Values.autoscaling.minReplicas .Values.replicas .Values.autoscaling.enabled | max 1 }}
HEADGATE_DRAIN_DELAY: {{ int .Values.drain.delaySeconds }}s
HEADGATE_DRAIN_TIMEOUT: {{ int .Values.drain.timeoutSeconds }}s
{{- if .Values.teamRulesConfigMaps }}
{{- with include "headgate.domainOwners" . }}
HEADGATE_DOMAIN_OWNERS: {{ quote . }}
{{- end }}
{{- end }}
{{- if .Values.overlay }}
HEADGATE_OVERLAY: /etc/headgate/overlay/overlay.yaml
{{- end }}
{{- with .Values.trustedProxies }}
HEADGATE_TRUSTED_PROXIES: {{ join "," . | quote }}
{{- end }}
{{- if .Values.adminTokenSecret.name }}
HEADGATE_ADMIN_TOKEN_FILE: /etc/headgate/admin-token/{{ .Values.adminTokenSecret.key }}
{{- end }}
{{- with (.Values.webhook).url }}
HEADGATE_WEBHOOK_URL: {{ quote . }}
HEADGATE_WEBHOOK_SECRET_FILE: /etc/headgate/webhook-secret/{{ (include "headgate.webhookSecret" $ | fromYaml).key }}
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
{{- if (.Values.httpTls).secret }}
HEADGATE_HTTP_TLS_CERT: /etc/headgate/http-tls/tls.crt
HEADGATE_HTTP_TLS_KEY: /etc/headgate/http-tls/tls.key
{{- end }}
{{- if (.Values.httpTls).askForClientCertificate }}
HEADGATE_HTTP_TLS_CLIENT_CA: /etc/headgate/http-tls/ca.crt
{{- end }}
{{- if or .Values.callers .Values.existingCallersConfigMap }}
HEADGATE_CALLERS_FILE: /etc/headgate/callers/callers.yaml
{{- end }}
{{- end }}

{{- define "headgate.rulesConfigMap" -}}
{{ .Values.existingRulesConfigMap | default (printf "%s-rules" (include "headgate.name" .)) }}
{{- end }}

{{/*
The pod's volumes by name, as a YAML mapping. Each is mounted under /etc/headgate, at its `folder` or else at its name.
A folder of rules has its ConfigMap's name, so that a message about a file says whose it is.
*/}}
{{- define "headgate.volumes" -}}
rules:
  folder: rules/{{ include "headgate.rulesConfigMap" . }}
  configMap: {name: {{ include "headgate.rulesConfigMap" . | quote }}}
{{- range $index, $team := .Values.teamRulesConfigMaps }}
team-rules-{{ $index }}:
  folder: rules/{{ $team.name }}
  {{- /* Optional, so that one team's missing ConfigMap does not stop a pod from starting. */}}
  configMap: {name: {{ quote $team.name }}, optional: true}
{{- end }}
{{- if or .Values.callers .Values.existingCallersConfigMap }}
callers:
  configMap: {name: {{ .Values.existingCallersConfigMap | default (printf "%s-callers" (include "headgate.name" .)) | quote }}}
{{- end }}
{{- if .Values.overlay }}
overlay:
  configMap: {name: {{ include "headgate.name" . }}-overlay}
{{- end }}
{{- $webhook := include "headgate.webhookSecret" . | fromYaml }}
{{- range $volume, $secret := dict "admin-token" .Values.adminTokenSecret "store-password" .Values.store.passwordSecret "webhook-secret" $webhook }}
{{- if $secret.name }}
{{ $volume }}:
  secret:
    secretName: {{ $secret.name | quote }}
    items: [{key: {{ quote $secret.key }}, path: {{ quote $secret.key }}}]
{{- end }}
{{- end }}
{{- range $volume, $tls := dict "grpc-tls" .Values.grpcTls "http-tls" .Values.httpTls "store-tls" .Values.store.tls }}
{{- if ($tls).secret }}
{{ $volume }}:
  secret: {secretName: {{ quote $tls.secret }}}
{{- end }}
{{- end }}
{{- end }}

{{/*
The Deployment's `replicas` under the autoscaler, or nothing.

If an upgrade drops a field that Helm had set, Kubernetes resets it, which here means one pod. So the running number is
repeated. Under server-side apply that can stop once the autoscaler owns the field, and a rollback then has no conflict.
*/}}
{{- define "headgate.autoscaledReplicas" -}}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "headgate.name" .) }}
  {{- $helmSetsReplicas := true }}
  {{- range .metadata.managedFields }}
    {{- $fields := dig "fieldsV1" "f:spec" dict . }}
    {{- if and (eq .operation "Apply") (hasKey $fields "f:selector") }}
      {{- $helmSetsReplicas = hasKey $fields "f:replicas" }}
    {{- end }}
  {{- end }}
  {{- if $helmSetsReplicas }}{{ .spec.replicas }}{{ end }}
{{- end }}
{{- end }}

{{/*
Says "true" if a new pod would not share its counts with a running one, so that side by side each would allow a whole
limit. That is so in memory and in a file, and when the store or the names of its keys change.
*/}}
{{- define "headgate.podsWouldCountApart" -}}
{{- $store := include "headgate.store" . }}
{{- $isApart := or (eq $store "memory") (hasPrefix "sqlite:" $store) }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "headgate.name" .) }}
  {{- $new := merge (dict "HEADGATE_STORE" $store) ($.Values.env | default dict) }}
  {{- $running := dict }}
  {{- range (first .spec.template.spec.containers).env }}
    {{- $_ := set $running .name (.value | default "") }}
  {{- end }}
  {{- range list "HEADGATE_STORE" "HEADGATE_KEY_FORMAT" "CACHE_KEY_PREFIX" }}
    {{- $isApart = or $isApart (ne (get $new . | toString) (get $running .)) }}
  {{- end }}
{{- end }}
{{- if $isApart }}true{{ end }}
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
