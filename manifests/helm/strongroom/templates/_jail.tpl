{{/* What a pod needs to start the jail that `own` names. */}}

{{- define "pod.jailing" -}}
{{- if and (eq .own.jail "bubblewrap") (not .own.sandbox) }}
# Kubernetes unmasks /proc only in a user namespace.
hostUsers: false
{{- end }}
{{- end }}

{{- define "container.jailing" -}}
{{- if and (eq .own.jail "bubblewrap") .own.sandbox }}
# Kata has no pod user namespaces, which leaves only this to unmask /proc. It is the guest's.
privileged: true
readOnlyRootFilesystem: true
{{- else }}
{{- include "container.unprivileged" . | nindent 0 }}
{{- if eq .own.jail "bubblewrap" }}
# The kernel mounts a new /proc for the jail only if no part of the old one is covered.
procMount: Unmasked
seccompProfile: {{ include "node.profile" .top.Values.bubblewrap.seccompProfile }}
{{- with .top.Values.bubblewrap.appArmorProfile }}
appArmorProfile: {{ include "node.profile" . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "node.profile" -}}
{{- if eq . "Unconfined" -}}
{type: Unconfined}
{{- else -}}
{type: Localhost, localhostProfile: {{ toJson . }}}
{{- end -}}
{{- end }}
