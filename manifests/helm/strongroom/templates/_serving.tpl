{{/* What brokers and workers have, and the setup pod has not. */}}

{{- define "serving.deployment" -}}
{{- if and (include "part.sealed" .) (include "needs.setup" .top) }}
replicas: 0
{{- else if not .own.autoscaling.enabled }}
replicas: {{ toJson .own.replicas }}
{{- end }}
selector:
  matchLabels:
    {{- include "part.selector" . | nindent 4 }}
{{- end }}

{{- define "serving.pod" -}}
{{ include "pod.spec" . }}
serviceAccountName: {{ include "part.name" . | toJson }}
{{- include "pod.jailing" . }}
# After draining, it still has to record how the remaining runs ended.
terminationGracePeriodSeconds: {{ add .own.drainSeconds 30 }}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "part.selector" $ | nindent 8 }}
  {{- end }}
{{- end }}

{{- define "serving.arguments" -}}
- --jail={{ .own.jail }}
- --monitor={{ include "any.address" .top }}:9464
- --log-format={{ .top.Values.logFormat }}
{{- end }}

{{- define "serving.container" -}}
image: {{ toJson .top.Values.image }}
{{- include "container.environment" . | trim | nindent 0 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- include "container.jailing" . | trim | nindent 2 }}
startupProbe:
  httpGet: {path: /livez, port: monitor}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
# Slow to act, as a restart ends every run in the pod.
livenessProbe:
  httpGet: {path: /livez, port: monitor}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  {{- if include "part.sealed" . }}
  # Only the launcher whose turn it is listens. /readyz would keep out the stewards that it waits for.
  tcpSocket: {port: api}
  periodSeconds: 1
  {{- else }}
  httpGet: {path: /readyz, port: monitor}
  periodSeconds: 5
  {{- end }}
  timeoutSeconds: 5
  failureThreshold: 2
{{- end }}
