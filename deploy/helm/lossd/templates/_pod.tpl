{{- define "lossd.args" -}}
- --log_format=json
{{- $namesDevices := regexMatch "(^| )--devices=" (join " " .Values.extraArgs) }}
{{- with and (not $namesDevices) (int .Values.gpus.count) }}
{{- /* By name, so that a Pod whose GPU is broken fails, and does not serve on its CPU instead. */}}
- --devices={{ range until . }}{{ if . }},{{ end }}cuda:{{ . }}{{ end }}
{{- end }}
{{- if eq .Values.mode "training" }}
- --data_dir=/data
{{- else }}
- --data_dir=none
- --shutdown_delay={{ int .Values.shutdown.delaySeconds }}s
{{- /* A client looks for new Pods only when a connection ends. */}}
- --max_connection_age=5m
{{- end }}
{{- with .Values.auth }}
{{- if .tokenSecret }}
- --token_file=/etc/lossd/token
{{- end }}
{{- if .tlsSecret }}
- --tls_cert=/etc/lossd/tls.crt
- --tls_key=/etc/lossd/tls.key
{{- end }}
{{- if .clientCaSecret }}
- --tls_client_ca=/etc/lossd/ca.crt
{{- end }}
{{- if .allowUnauthenticated }}
- --allow_unauthenticated
{{- end }}
{{- end }}
{{- with .Values.load.files }}
- {{ printf "--load=/weights/%s" (join ",/weights/" .) | quote }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "lossd.pod" -}}
{{- $training := eq .Values.mode "training" }}
{{- $auth := .Values.auth }}
{{- $hasSecrets := or $auth.tokenSecret $auth.tlsSecret }}
{{- $resources := deepCopy .Values.resources }}
{{- with int .Values.gpus.count }}
  {{- $resources = merge $resources (dict "limits" (dict $.Values.gpus.resourceName .)) }}
{{- end -}}
metadata:
  {{- /* No version among them, so that a new chart restarts the Pods only if it changes them. */}}
  labels:
    {{- include "lossd.selector" . | nindent 4 }}
    {{- with .Values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with .Values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- range $field := list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "runtimeClassName" "serviceAccountName" "tolerations" "topologySpreadConstraints" }}
  {{- with get $.Values $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* Of the 30 seconds, open requests get 10, and the devices' last calls the rest. */}}
  terminationGracePeriodSeconds: {{ add 30 (ternary .Values.shutdown.checkpointSeconds .Values.shutdown.delaySeconds $training) }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: lossd
      image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        {{- include "lossd.args" . | nindent 8 }}
      {{- if not (int .Values.gpus.count) }}
      env:
        {{- /* NVIDIA's base image asks for all of the node's GPUs, though others hold them. */}}
        - name: NVIDIA_VISIBLE_DEVICES
          value: void
      {{- end }}
      ports:
        - name: grpc
          containerPort: 50051
        - name: http
          containerPort: 9090
      {{- /* This covers the devices' self-tests. /healthz answers while weights load, however long that takes. */}}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 3
        failureThreshold: 3
      resources:
        {{- toYaml $resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      terminationMessagePolicy: FallbackToLogsOnError
      {{- if or $training $hasSecrets .Values.load.volume }}
      volumeMounts:
        {{- if $training }}
        - {name: data, mountPath: /data}
        {{- end }}
        {{- if $hasSecrets }}
        - {name: secrets, mountPath: /etc/lossd, readOnly: true}
        {{- end }}
        {{- if .Values.load.volume }}
        - {name: weights, mountPath: /weights, readOnly: true}
        {{- end }}
      {{- end }}
  {{- if or $hasSecrets .Values.load.volume }}
  volumes:
    {{- if $hasSecrets }}
    - name: secrets
      projected:
        defaultMode: 288  # 0440, for fsGroup.
        sources:
          {{- range $value, $keys := dict "tokenSecret" (list "token") "tlsSecret" (list "tls.crt" "tls.key") "clientCaSecret" (list "ca.crt") }}
          {{- with get $auth $value }}
          - secret:
              name: {{ quote . }}
              items:
                {{- range $keys }}
                - {key: {{ . }}, path: {{ . }}}
                {{- end }}
          {{- end }}
          {{- end }}
    {{- end }}
    {{- with .Values.load.volume }}
    {{- $source := deepCopy . }}
    {{- /* Else the kubelet may give the files to fsGroup. */}}
    {{- with $source.persistentVolumeClaim }}{{ $_ := set . "readOnly" true }}{{ end }}
    - name: weights
      {{- toYaml $source | nindent 6 }}
    {{- end }}
  {{- end }}
{{- end }}
