{{- include "headgate.validate" . }}
{{- $volumes := include "headgate.volumes" . | fromYaml }}
{{- $hasVolume := (.Values.persistence).enabled }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty (.Values.httpTls).secret) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headgate.metadata" (list . "server" "") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- else }}
  {{- with include "headgate.autoscaledReplicas" . }}
  replicas: {{ . }}
  {{- end }}
  {{- end }}
  strategy:
    {{- if include "headgate.podsWouldCountApart" . }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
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
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # Service links add variables such as REDIS_PORT, which look like settings.
      enableServiceLinks: false
      # Five seconds to spare, so that the drain ends before the kubelet's SIGKILL.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
      securityContext:
        {{- include "headgate.podSecurityContext" (list . $hasVolume) | nindent 8 }}
      containers:
        - name: headgate
          image: {{ include "headgate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # The image's own entry point is /bin/ratelimit, which takes the defaults of envoyproxy/ratelimit.
          command: [/bin/headgate]
          env:
            {{- $env := include "headgate.defaultEnv" . | fromYaml }}
            {{- range $name, $value := merge (include "headgate.env" . | fromYaml) .Values.env }}
              {{- $_ := set $env $name $value }}
            {{- end }}
            {{- /* toJson, because `quote` alone writes 1000000 as 1e+06. */}}
            {{- range $name, $value := $env }}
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
            - {name: metrics, containerPort: {{ include "headgate.metricsPort" . }}}
          # The two probes that restart a pod use /livez, which does not depend on the store.
          startupProbe:
            httpGet: {path: /livez, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthcheck, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 3
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "headgate.containerSecurityContext" . | nindent 12 }}
          volumeMounts:
            {{- range $name, $source := $volumes }}
            - {name: {{ $name }}, mountPath: /etc/headgate/{{ $source.folder | default $name }}, readOnly: true}
            {{- end }}
            {{- if $hasVolume }}
            - {name: headgate-data, mountPath: /var/lib/headgate}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- /* A sidecar without a security context gets one that the restricted Pod Security level admits. */}}
        {{- range .Values.sidecars }}
        {{- $defaults := dict "securityContext" (include "headgate.containerSecurityContext" $ | fromYaml) }}
        - {{ ternary . (merge $defaults .) (hasKey . "securityContext") | toJson }}
        {{- end }}
      volumes:
        {{- range $name, $source := $volumes }}
        - name: {{ $name }}
          {{- omit $source "folder" | toYaml | nindent 10 }}
        {{- end }}
        {{- if $hasVolume }}
        - name: headgate-data
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (printf "%s-data" (include "headgate.name" .)) | quote }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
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
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        {{- $defaults := dict "labelSelector" (dict "matchLabels" (include "headgate.selector" (list $ "server") | fromYaml)) }}
        - {{ ternary . (merge $defaults .) (hasKey . "labelSelector") | toJson }}
        {{- end }}
      {{- end }}
      {{- include "headgate.placement" . | nindent 6 }}
