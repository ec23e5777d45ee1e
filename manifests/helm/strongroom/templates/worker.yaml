{{- $own := .Values.worker }}
{{- $it := dict "top" . "part" "worker" "own" $own }}
{{- $sgx := eq $own.backend "sgx" }}
{{- $annotations := deepCopy $own.podAnnotations }}
{{- if and $sgx $own.sandbox }}
{{- /* Kata sizes its virtual machine's EPC by this annotation, whatever the plugin's names. */}}
{{- $_ := set $annotations "sgx.intel.com/epc" $own.enclaveMemory }}
{{- end }}
{{- if .Values.broker.settings.bases }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
spec:
  {{- include "serving.deployment" $it | trim | nindent 2 }}
  strategy:
    # There may be no EPC for a new pod until an old one has gone.
    rollingUpdate: {maxUnavailable: {{ toJson $own.maxUnavailable }}, maxSurge: 25%}
  template:
    metadata:
      labels:
        {{- include "part.selector" $it | nindent 8 }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "serving.pod" $it | nindent 6 }}
      {{- include "aesmd.sidecar" $own | trim | nindent 6 }}
      containers:
        - name: worker
          args:
            - worker
            - --token-file=/secrets/worker/token
            - {{ printf "--broker=%s:7443" (include "service.host" .) | toJson }}
            - --backend={{ $own.backend }}
            - --slots={{ toJson $own.slots }}
            # By default it would take the whole node's EPC for its own.
            - --memory={{ $own.enclaveMemory }}
            {{- /* Half of the volume, as a pod that overfills it is evicted. */}}
            - --cache={{ regexFind "^[0-9]+" $own.scratch | mul 512 }}{{ get (dict "Mi" "Ki" "Gi" "Mi" "Ti" "Gi") (regexFind ".i$" $own.scratch) }}
            - --drain-seconds={{ toJson $own.drainSeconds }}
            {{- include "serving.arguments" $it | nindent 12 }}
          {{- include "serving.container" $it | nindent 10 }}
          ports:
            - {name: monitor, containerPort: 9464}
          resources: {{ include "sgx.resources" (dict "own" $own "worker" $own) }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /var/lib/strongroom}
            - {name: token, mountPath: /secrets/worker, readOnly: true}
            {{- include "aesmd.mount" $own | trim | nindent 12 }}
      volumes:
        {{- include "scratch.volumes" $own | nindent 8 }}
        - name: token
          secret:
            secretName: {{ toJson $own.tokenSecret }}
            items: [{key: token, path: token}]
            defaultMode: 288  # 0440
        {{- include "aesmd.volumes" $own | trim | nindent 8 }}
{{- end }}
