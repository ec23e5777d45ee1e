{{- if .Values.broker.settings.bases }}
{{- range $part, $own := pick .Values "broker" "worker" }}
{{- $it := dict "top" $ "part" $part }}
{{- /* A standby is never ready, so a budget would keep a sealed broker on its node for ever. */}}
{{- if include "part.sealed" $it }}{{ continue }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $own.maxUnavailable }}
  # Or an outage of the database, which makes every pod unready, would stop nodes from draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "part.selector" $it | nindent 6 }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "part.name" $it | toJson }}}
  minReplicas: {{ toJson $own.replicas }}
  maxReplicas: {{ toJson $own.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ toJson $own.autoscaling.cpuPercent }}}
    {{- with $own.autoscaling.waitingRuns }}
    - type: External
      external:
        metric: {name: strongroom_runs_waiting}
        target: {type: AverageValue, averageValue: {{ toJson . }}}
    {{- end }}
  behavior:
    # A pod takes its sessions and warm enclaves with it.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
{{- end }}
