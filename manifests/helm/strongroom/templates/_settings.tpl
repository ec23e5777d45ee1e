{{/*
Helm's toToml writes every number from a values file as a float, which the broker refuses where it
wants an integer. JSON's numbers, booleans and strings are TOML's too, but for the character DEL.
A null, by which one values file takes back what another set, is left out.
*/}}
{{- define "toml.value" -}}
{{- if kindIs "map" . -}}
  {{- $pairs := list -}}
  {{- range $key, $value := . -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $pairs = append $pairs (printf "%s = %s" (include "toml.value" $key) (include "toml.value" $value)) -}}
    {{- end -}}
  {{- end -}}
  { {{ join ", " $pairs }} }
{{- else if kindIs "slice" . -}}
  {{- $items := list -}}
  {{- range . }}{{ $items = append $items (include "toml.value" .) }}{{ end -}}
  [{{ join ", " $items }}]
{{- else -}}
  {{ toJson . | replace "\x7f" "\\u007f" }}
{{- end -}}
{{- end }}

{{- define "toml" -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) -}}
{{ $key }} = {{ include "toml.value" $value }}
{{ end -}}
{{- end -}}
{{- end }}

{{/* Invitations point to the first host, so the operator's come first. */}}
{{- define "broker.hosts" -}}
{{ append .Values.broker.settings.hosts (include "service.host" .) | uniq | toJson }}
{{- end }}

{{- define "broker.toml" -}}
{{- $ours := dict
  "listen" (printf "%s:7443" (include "any.address" .))
  "hosts" (include "broker.hosts" . | fromJsonArray)
  "drain_seconds" .Values.broker.drainSeconds
-}}
{{- include "toml" (omit .Values.broker.settings "hosts") -}}
{{- include "toml" $ours -}}
{{- end }}

{{/* A line of shell that prints the bases of $STRONGROOM_HOME's broker as a values file. */}}
{{- define "print.bases" -}}
python -c 'import json, sys, tomllib
bases = tomllib.load(sys.stdin.buffer)["bases"]
print(json.dumps({"broker": {"settings": {"bases": bases}}}))' <"$STRONGROOM_HOME/broker/broker.toml"
{{- end }}

{{- define "broker.custody" -}}
{{ hasKey .Values.broker.settings "sealed" | ternary "stewards" (dig "master_key" "file" (.Values.broker.settings.custody | default dict)) }}
{{- end }}

{{/* These two are empty for no. */}}
{{- define "part.sealed" -}}
{{ if and (eq .part "broker") .top.Values.broker.settings.sealed }}yes{{ end }}
{{- end }}

{{- define "needs.setup" -}}
{{- with .Values.broker.settings }}
{{- if or (not .bases) (and .sealed (not .sealed.release)) }}yes{{ end }}
{{- end }}
{{- end }}
