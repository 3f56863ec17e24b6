{{/* Refuses values that are valid one by one but not together. */}}
{{- define "headgate.validate" -}}
{{- include "headgate.validateText" . }}
{{- include "headgate.validateTeams" . }}
{{- include "headgate.validateStoreUrl" . }}
{{- include "headgate.validateKeeping" . }}
{{- $store := include "headgate.store" . }}
{{- $most := ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- if and (eq $store "memory") (gt $most 1) }}
  {{- fail (printf "%d replicas on the memory store would each allow the whole limit: set store.url or valkey.enabled" $most) }}
{{- end }}
{{- if (.Values.persistence).enabled }}
  {{- if or .Values.valkey.enabled .Values.store.url }}
    {{- fail "persistence.enabled makes a file the store: remove it, or else store.url and valkey.enabled" }}
  {{- end }}
  {{- if or (gt $most 1) .Values.autoscaling.enabled }}
    {{- fail "persistence.enabled is for one replica, with no autoscaling: for more, set store.url or valkey.enabled instead" }}
  {{- end }}
{{- else if (.Values.persistence).existingClaim }}
  {{- fail "persistence.existingClaim needs persistence.enabled" }}
{{- end }}
{{- if ne (empty (.Values.webhook).url) (empty ((.Values.webhook).secret).name) }}
  {{- fail "set both webhook.url and webhook.secret.name, or neither" }}
{{- end }}
{{- /* This is not in the schema, whose messages would show the URL. */}}
{{- if and (.Values.webhook).url (not (regexMatch `^https?://[^\s/@?#]+([/?]\S*)?$` .Values.webhook.url)) }}
  {{- fail "webhook.url must be an http:// or https:// address with no password: the receiver knows Headgate by its signature" }}
{{- end }}
{{- if and .Values.valkey.enabled .Values.store.url }}
  {{- fail "set store.url or valkey.enabled, not both" }}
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
{{- if and (.Values.httpTls).askForClientCertificate (not (.Values.httpTls).secret) }}
  {{- fail "httpTls.askForClientCertificate needs httpTls.secret" }}
{{- end }}
{{- if and .Values.callers .Values.existingCallersConfigMap }}
  {{- fail "set callers or existingCallersConfigMap, not both" }}
{{- end }}
{{- if and (.Values.valkey.persistence).existingClaim (not .Values.valkey.enabled) }}
  {{- fail "valkey.persistence.existingClaim needs valkey.enabled" }}
{{- end }}
{{- if and (.Values.valkey.persistence).existingClaim (not (include "headgate.valkeyHasVolume" .)) }}
  {{- fail "valkey.persistence.existingClaim needs valkey.persistence.enabled" }}
{{- end }}
{{- if and (.Values.prometheusRule).enabled (not .Values.serviceMonitor.enabled) (not (.Values.prometheusRule).selector) }}
  {{- fail "prometheusRule needs serviceMonitor.enabled, or a prometheusRule.selector that finds the metrics" }}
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

{{- define "headgate.validateText" -}}
{{- range $name, $file := .Values.rules }}
  {{- include "headgate.refuseRewrittenText" (list $file (printf "rules.%s" $name) "") }}
{{- end }}
{{- range $name := list "overlay" "callers" "teamRulesConfigMaps" }}
  {{- include "headgate.refuseRewrittenText" (list (get $.Values $name) $name "") }}
{{- end }}
{{- /* Most settings are numbers or flags. These are the ones whose text could look like either. */}}
{{- range $name, $value := .Values.env }}
  {{- if regexMatch "_(PREFIX|NAME|NAMESPACE|ID|AUTH|HEADER|SAN|HOST)$" $name }}
    {{- include "headgate.refuseRewrittenText" (list $value (printf "env.%s" $name) "value") }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "headgate.validateTeams" -}}
{{- $names := list }}
{{- range .Values.teamRulesConfigMaps }}
  {{- if kindIs "string" . }}
    {{- fail (printf "teamRulesConfigMaps must say which domains %s owns: write {name: %s, domains: [%s]}" . . (trimSuffix "-rules" .)) }}
  {{- end }}
  {{- if eq .name (include "headgate.rulesConfigMap" $) }}
    {{- fail (printf "%s holds the release's own rules: remove it from teamRulesConfigMaps" .name) }}
  {{- end }}
  {{- if has .name $names }}
    {{- fail (printf "teamRulesConfigMaps has %s twice: give all its domains in one entry" .name) }}
  {{- end }}
  {{- $names = append $names .name }}
{{- end }}
{{- end }}

{{/*
Accepts only an address with no room for a password. This is not in the schema, whose messages would show the URL.
A lone word before the `@` is the password to Headgate, unless a Secret gives one.
*/}}
{{- define "headgate.validateStoreUrl" -}}
{{- $url := .Values.store.url | default "memory" }}
{{- $login := printf `([^:@?#]*:%s@)?` (ternary "" "?" (empty .Values.store.passwordSecret.name)) }}
{{- $host := `([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?` }}
{{- $hosts := printf `%s%s(, *%s)*` $login $host $host }}
{{- $address := printf `^(memory|(redis|valkey)s?((-cluster)?://%s|-sentinel://%s/[\w.%%-]+)(/[0-9]{0,3})?)$` $hosts $hosts }}
{{- if or (not (regexMatch $address $url)) (regexMatch `(?i)%3a.*@` $url) }}
  {{- fail "store.url holds a password, or something else that is no part of an address such as valkey://HOST:PORT/DB: put a password in a Secret, and name that in store.passwordSecret" }}
{{- end }}
{{- end }}

{{/* Refuses client records and ledgers that a restart would forget. */}}
{{- define "headgate.validateKeeping" -}}
{{- $fix := "" }}
{{- if eq (include "headgate.store" .) "memory" }}
  {{- $fix = "set valkey.enabled or the store.url of a Valkey, or persistence.enabled for one pod with a volume" }}
{{- else if and .Values.valkey.enabled (not (include "headgate.valkeyHasVolume" .)) }}
  {{- $fix = "set valkey.persistence.enabled" }}
{{- end }}
{{- if $fix }}
  {{- $files := dict "overlay" (.Values.overlay | default list) }}
  {{- range $name, $file := .Values.rules }}
    {{- $_ := set $files (printf "rules.%s" $name) $file }}
  {{- end }}
  {{- range $path, $file := $files }}
    {{- $found := dict }}
    {{- include "headgate.readRules" (list $file $found) }}
    {{- with $found.keeps }}
      {{- fail (printf "%s has `%s`, and a restart would forget what that keeps: %s" $path . $fix) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
