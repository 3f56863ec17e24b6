{{- if .Values.valkey.enabled -}}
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
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          command: [valkey-server]
          args: [
            --save, "",
            --protected-mode, "no",
            --maxmemory, {{ quote .Values.valkey.maxMemory }},
            --maxmemory-policy, volatile-ttl,
            {{- if .Values.store.passwordSecret.name }}
            --requirepass, "$(PASSWORD)",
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
{{- end }}
