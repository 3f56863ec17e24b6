{{/* What the chart reads in rules. A template that finds things adds them to a mapping that its caller passes. */}}

{{/*
Refuses text that Helm has read as a number or a flag. By then `NO` is `false` and `0123` is 83, so what was typed
cannot be put back. Takes (list VALUE PATH FIELD), where FIELD is the name that the value is under.
*/}}
{{- define "headgate.refuseRewrittenText" -}}
{{- $value := index . 0 }}
{{- $path := index . 1 }}
{{- $field := index . 2 }}
{{- $textFields := list "domain" "domains" "name" "key" "value" "cidr" "regex" "path" "from" "calendar" "lockout"
  "reservation_timeout" "client_keys" "secret_keys" "certificate" "token_sha256" }}
{{- if kindIs "map" $value }}
  {{- range $key, $inner := $value }}
    {{- /* Helm turns every key back into text, so one that had quotes looks like one that was rewritten. */}}
    {{- if regexMatch `^(true|false|-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?|-?\.inf|\.nan)$` $key }}
      {{- fail (printf "%s has the name %s, which may not be what you typed: Helm reads NO as false and 0123 as 83. Choose another name, or give the file as text, after a `|`" $path $key) }}
    {{- end }}
    {{- /* The names under these two are the user's own, and are not fields. */}}
    {{- $isFree := has $field (list "plans" "metadata") }}
    {{- include "headgate.refuseRewrittenText" (list $inner (printf "%s.%s" $path $key) (ternary $field $key $isFree)) }}
  {{- end }}
{{- else if kindIs "slice" $value }}
  {{- range $index, $inner := $value }}
    {{- include "headgate.refuseRewrittenText" (list $inner (printf "%s[%d]" $path $index) $field) }}
  {{- end }}
{{- else if and (has $field $textFields) (not (kindIs "string" $value)) (not (kindIs "invalid" $value)) }}
  {{- fail (printf "%s must be text, but Helm read it as a %s, which changes the likes of NO and 0123: put it in quotes, or use --set-string" $path (ternary "flag" "number" (kindIs "bool" $value))) }}
{{- end }}
{{- end }}

{{/*
Reads a rule file or an overlay, given as values or as text. Takes (list FILE FOUND). FOUND gets `domains`, a list, and
`keeps`, the name of a field that needs a lasting store, if there is one.
*/}}
{{- define "headgate.readRules" -}}
{{- $file := first . }}
{{- $found := set (last .) "domains" list }}
{{- if kindIs "string" $file }}
  {{- range $text := regexSplit `(?m)^(---|\.\.\.)(\s|$)` (trimPrefix "\ufeff" $file) -1 }}
    {{- $document := fromYaml $text }}
    {{- include "headgate.findKept" (list $document $found) }}
    {{- if hasKey $document "Error" }}
      {{- /* Headgate reads some YAML that Helm cannot, such as `value: .inf`. */}}
      {{- with regexFind `\b(client_keys|ledger)["']?\s*:` (regexReplaceAll `(?m)(^|\s)#.*` $text "") }}
        {{- $_ := set $found "keeps" (regexFind `\w+` .) }}
      {{- end }}
    {{- end }}
    {{- $domain := $document.domain }}
    {{- if not (kindIs "string" $domain) }}
      {{- /* Headgate takes `domain: 0123` as it is typed. */}}
      {{- $line := regexFind `(?m)^domain:[ \t]+["']?[\w./+-]+["']?[ \t\r]*(#|$)` $text }}
      {{- $domain = regexFind `[\w./+-]+` (trimPrefix "domain:" $line) }}
    {{- end }}
    {{- $_ := set $found "domains" (append $found.domains $domain | compact) }}
  {{- end }}
{{- else }}
  {{- include "headgate.findKept" (list $file $found) }}
  {{- if kindIs "map" $file }}
    {{- $_ := set $found "domains" (list $file.domain | compact) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Sets `keeps` in FOUND if VALUE has client records or a ledger at any depth. Takes (list VALUE FOUND). */}}
{{- define "headgate.findKept" -}}
{{- $value := first . }}
{{- $found := last . }}
{{- if kindIs "map" $value }}
  {{- if $value.client_keys }}
    {{- $_ := set $found "keeps" "client_keys" }}
  {{- else if kindIs "map" $value.ledger }}
    {{- $_ := set $found "keeps" "ledger" }}
  {{- end }}
  {{- range omit $value "plans" "metadata" }}
    {{- include "headgate.findKept" (list . $found) }}
  {{- end }}
{{- else if kindIs "slice" $value }}
  {{- range $value }}
    {{- include "headgate.findKept" (list . $found) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Says "true" if some domain matches both patterns, in which `*` is any text. Takes (list ONE OTHER). */}}
{{- define "headgate.domainsOverlap" -}}
{{- $one := splitList "*" (first .) }}
{{- $other := splitList "*" (last .) }}
{{- if and (rest $one) (rest $other) }}
  {{- /* The stars of each can take the middle of the other, so only the ends can differ. */}}
  {{- $startsAgree := or (hasPrefix (first $one) (first $other)) (hasPrefix (first $other) (first $one)) }}
  {{- $endsAgree := or (hasSuffix (last $one) (last $other)) (hasSuffix (last $other) (last $one)) }}
  {{- if and $startsAgree $endsAgree }}true{{ end }}
{{- else }}
  {{- $pair := ternary . (reverse .) (empty (rest $other)) }}
  {{- if regexMatch (printf "^%s$" (regexQuoteMeta (first $pair) | replace `\*` ".*")) (last $pair) }}true{{ end }}
{{- end }}
{{- end }}

{{/* The value of HEADGATE_DOMAIN_OWNERS. A folder has the name of its ConfigMap. Refuses a domain with two owners. */}}
{{- define "headgate.domainOwners" -}}
{{- $ownDomains := list }}
{{- range $name, $file := .Values.rules }}
  {{- $found := dict }}
  {{- include "headgate.readRules" (list $file $found) }}
  {{- range $found.domains }}
    {{- if contains "*" . }}
      {{- fail (printf "rules.%s has the domain %q, which as an owner's would be a pattern: rename it" $name .) }}
    {{- end }}
    {{- $ownDomains = append $ownDomains . }}
  {{- end }}
{{- end }}
{{- $claims := list }}
{{- $settings := list }}
{{- range $owner := prepend .Values.teamRulesConfigMaps (dict "name" (include "headgate.rulesConfigMap" .) "domains" $ownDomains) }}
  {{- $earlier := $claims }}
  {{- range $domain := uniq $owner.domains }}
    {{- if regexMatch `[,=]|^\s|\s$` $domain }}
      {{- fail (printf "%s cannot own the domain %q, which has a comma, an equals sign or a space at an end: rename it" $owner.name $domain) }}
    {{- end }}
    {{- range $earlier }}
      {{- if include "headgate.domainsOverlap" (list .domain $domain) }}
        {{- fail (printf "%s claims %q and %s claims %q, but a domain can have only one owner: change teamRulesConfigMaps" .owner .domain $owner.name $domain) }}
      {{- end }}
    {{- end }}
    {{- $claims = append $claims (dict "domain" $domain "owner" $owner.name) }}
    {{- $settings = append $settings (printf "%s=%s" $domain $owner.name) }}
  {{- end }}
{{- end }}
{{- join "," $settings }}
{{- end }}
