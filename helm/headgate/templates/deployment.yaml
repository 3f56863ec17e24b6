{{- include "headgate.validate" . }}
{{- $volumes := include "headgate.volumes" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headgate.metadata" (list . "server" "") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "headgate.selector" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "headgate.labels" (list . "server") | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # Service links add variables such as REDIS_PORT, which look like settings.
      enableServiceLinks: false
      # Five seconds to spare, so that the drain ends before the kubelet's SIGKILL.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: headgate
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            {{- /* toJson, because `quote` alone writes 1000000 as 1e+06. */}}
            {{- range $name, $value := merge (include "headgate.env" . | fromYaml) .Values.env }}
            - name: {{ $name }}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 10
            timeoutSeconds: 3
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "headgate.containerSecurityContext" . | nindent 12 }}
          volumeMounts:
            {{- range $name, $_ := $volumes }}
            - {name: {{ $name }}, mountPath: /etc/headgate/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $name, $source := $volumes }}
        - name: {{ $name }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "headgate.selector" (list . "server") | nindent 20 }}
        {{- end }}
      {{- include "headgate.placement" . | nindent 6 }}
