{{/* As JSON, a container's limits for `epc` (a size) and one of each of `devices`. */}}
{{- define "sgx.limits" -}}
{{- $epc := .epc }}
{{- if eq .sgx.epcUnit "MiB" }}
{{- $mebibytes := get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind ".i$" .epc) }}
{{- $epc = regexFind "^[0-9]+" .epc | mul $mebibytes | toString }}
{{- end }}
{{- $limits := dict .sgx.epcResource $epc }}
{{- range compact .devices }}
{{- $_ := set $limits . 1 }}
{{- end }}
{{- toJson $limits }}
{{- end }}

{{/* The rest are for any pod that starts enclaves. SGX is as the values under `worker` say. */}}

{{/* As JSON. Asked for here, so that nothing depends on Intel's webhook, which fails open. */}}
{{- define "sgx.resources" -}}
{{- $resources := deepCopy .own.resources }}
{{- if eq .worker.backend "sgx" }}
{{- $limits := include "sgx.limits" (dict "sgx" .worker.sgx "epc" .own.enclaveMemory "devices" (list .worker.sgx.enclaveResource)) }}
{{- $_ := mergeOverwrite $resources (dict "limits" (fromJson $limits)) }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{- define "aesmd.sidecar" -}}
{{- if .aesmd.image }}
initContainers:
  # A sidecar: it starts before the pod's container, and stops after that has drained.
  - name: aesmd
    restartPolicy: Always
    image: {{ toJson .aesmd.image }}
    securityContext:
      {{- include "container.unprivileged" . | nindent 6 }}
    {{- $devices := list .sgx.enclaveResource .sgx.provisionResource }}
    {{- $limits := include "sgx.limits" (dict "sgx" .sgx "epc" "1Mi" "devices" $devices) }}
    resources: {{ mergeOverwrite (deepCopy .aesmd.resources) (dict "limits" (fromJson $limits)) | toJson }}
    volumeMounts:
      - {name: aesmd-socket, mountPath: /var/run/aesmd}
      {{- range list "aesmd.conf" "sgx_default_qcnl.conf" }}
      - {name: aesmd-settings, mountPath: /etc/{{ . }}, subPath: {{ . }}, readOnly: true}
      {{- end }}
{{- end }}
{{- end }}

{{- define "aesmd.mount" -}}
{{- if eq .backend "sgx" }}
- {name: aesmd-socket, mountPath: /var/run/aesmd, readOnly: true}
{{- end }}
{{- end }}

{{- define "aesmd.volumes" -}}
{{- if .aesmd.image }}
- name: aesmd-socket
  emptyDir: {medium: Memory, sizeLimit: 1Mi}
- name: aesmd-settings
  configMap: {name: {{ toJson .aesmd.configMap }}}
{{- else if eq .backend "sgx" }}
- name: aesmd-socket
  hostPath: {path: {{ toJson .aesmd.hostPath }}, type: Directory}
{{- end }}
{{- end }}
