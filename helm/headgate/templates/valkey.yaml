{{- if .Values.valkey.enabled -}}
{{- $persistence := .Values.valkey.persistence | default dict -}}
{{- $hasVolume := include "headgate.valkeyHasVolume" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headgate.metadata" (list . "valkey" "-valkey") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each hold a part of the counts.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "headgate.selector" (list . "valkey") | nindent 6 }}
  template:
    metadata:
      # No version among the labels: an upgrade of the chart would restart Valkey and lose the counts.
      labels:
        {{- include "headgate.selector" (list . "valkey") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- include "headgate.podSecurityContext" (list . $hasVolume) | nindent 8 }}
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          {{- if .Values.store.passwordSecret.name }}
          # Headgate reads the password without a byte order mark or a line ending, so Valkey must too.
          command:
            - sh
            - -c
            - |
              mark=$(printf '\357\273\277')
              password=$(printf %s "${PASSWORD#"$mark"}" | tr -d '\r')
              exec valkey-server "$@" --requirepass "${password:?the Secret is empty}"
            - sh
          {{- else }}
          command: [valkey-server]
          {{- end }}
          args: [
            --save, "",
            --protected-mode, "no",
            --maxmemory, {{ quote .Values.valkey.maxMemory }},
            --maxmemory-policy, noeviction,
            {{- if $hasVolume }}
            --appendonly, "yes",
            --dir, /data,
            {{- end }}
          ]
          {{- if .Values.store.passwordSecret.name }}
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {{ toJson .Values.store.passwordSecret }}
          {{- end }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            {{- toYaml .Values.valkey.resources | nindent 12 }}
          securityContext:
            {{- include "headgate.containerSecurityContext" . | nindent 12 }}
      {{- if $hasVolume }}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ $persistence.existingClaim | default (printf "%s-valkey" (include "headgate.name" .)) | quote }}
      {{- end }}
      {{- include "headgate.placement" . | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "headgate.metadata" (list . "valkey" "-valkey") | nindent 2 }}
spec:
  selector:
    {{- include "headgate.selector" (list . "valkey") | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey, appProtocol: tcp}
{{- if and $hasVolume (not $persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "headgate.metadata" (list . "valkey" "-valkey") | nindent 2 }}
  annotations:
    # Client records may exist nowhere else, so they outlive the release.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $persistence.size | default "2Gi" | quote }}}
{{- end }}
{{- end }}
