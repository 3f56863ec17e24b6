{{- if and (.Values.persistence).enabled (not .Values.persistence.existingClaim) -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "headgate.metadata" (list . "server" "-data") | nindent 2 }}
  annotations:
    # Client records and ledgers exist nowhere else, so they outlive the release.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.persistence.accessMode | default "ReadWriteOncePod" }}]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size | default "2Gi" | quote }}}
{{- end }}
