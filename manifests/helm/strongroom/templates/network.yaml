{{- $peers := .Values.networkPolicy }}
{{- $brokers := include "part.selector" (dict "top" . "part" "broker") | fromYaml | dict "matchLabels" | dict "podSelector" }}
{{- $workers := include "part.selector" (dict "top" . "part" "worker") | fromYaml | dict "matchLabels" | dict "podSelector" }}
{{- $api := list (dict "protocol" "TCP" "port" 7443) }}
{{- $toBrokers := dict "to" (list $brokers) "ports" $api }}

{{- /* A rule with no peers admits everyone, so an empty list must give no rule at all. */}}
{{- $monitoring := list }}
{{- with $peers.monitors }}
{{- $monitoring = list (dict "from" . "ports" (list (dict "protocol" "TCP" "port" 9464))) }}
{{- end }}
{{- $dns := list }}
{{- with $peers.dns }}
{{- $dns = list (dict "to" . "ports" (list (dict "protocol" "UDP" "port" 53) (dict "protocol" "TCP" "port" 53))) }}
{{- end }}
{{- $calls := list (dict "from" (concat (list $brokers $workers) $peers.clients) "ports" $api) }}
{{- range compact (list .Values.broker.settings.http .Values.broker.settings.jwks_listen) }}
{{- if $peers.clients }}
{{- $port := splitList ":" . | last | atoi }}
{{- $calls = append $calls (dict "from" $peers.clients "ports" (list (dict "protocol" "TCP" "port" $port))) }}
{{- end }}
{{- end }}

{{- $rules := dict
  "broker" (dict "ingress" (concat $calls $monitoring) "egress" (concat (list $toBrokers) $dns .Values.broker.egress))
  "worker" (dict "ingress" $monitoring "egress" (concat (list $toBrokers) $dns .Values.worker.egress))
}}
{{- if include "needs.setup" . }}
{{- $_ := set $rules "setup" (dict "egress" (concat $dns .Values.broker.egress)) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "part.metadata" (dict "top" . "part" "deny") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "release.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
{{- range $part, $allowed := $rules }}
{{- $it := dict "top" $ "part" $part }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "part.selector" $it | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- range $direction, $list := $allowed }}
  {{- with $list }}
  {{ $direction }}:
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
