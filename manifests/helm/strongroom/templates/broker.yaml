{{- $own := .Values.broker }}
{{- $it := dict "top" . "part" "broker" "own" $own }}
{{- $sealed := $own.settings.sealed }}
{{- $worker := .Values.worker }}
{{- $files := dict "master-keys" $own.masterKeysSecret "simulation" $own.simulationSecret }}
{{- if $own.settings.bases }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
data:
  broker.toml: {{ include "broker.toml" . | quote }}
  {{- if not $sealed }}
  add-base: |
    # Puts a base made from this image in the bucket, and prints the values that list it first.
    set -eu
    settings=$STRONGROOM_HOME/broker/broker.toml
    STRONGROOM_HOME=$(mktemp -d)
    trap 'rm -r "$STRONGROOM_HOME"' EXIT
    install -D "$settings" "$STRONGROOM_HOME/broker/broker.toml"
    made=$(strongroom base make --json)
    strongroom base use "$(python -c 'import json, sys; print(json.loads(sys.argv[1])["digest"])' "$made")" >&2
    {{- include "print.bases" . | nindent 4 }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ $own.service.type }}
  ipFamilies: [{{ .Values.ipFamily }}]
  selector:
    {{- include "part.selector" $it | nindent 4 }}
  ports:
    - {name: tls, port: 7443, targetPort: api}
    {{- with $own.settings.http }}
    - {name: tls-http, port: {{ splitList ":" . | last | atoi }}}
    {{- end }}
    {{- with $own.settings.jwks_listen }}
    - {name: jwks, port: {{ splitList ":" . | last | atoi }}}
    {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
spec:
  {{- include "serving.deployment" $it | trim | nindent 2 }}
  {{- if $sealed }}
  # No new pod is ready until every old one has gone, and a standby never is. This is "no deadline".
  progressDeadlineSeconds: 2147483647
  strategy:
    rollingUpdate: {maxUnavailable: 100%, maxSurge: 100%}
  {{- else }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "part.selector" $it | nindent 8 }}
      {{- /* Settings are read at start, so a change to them must replace the pods. */}}
      annotations: {{ merge (dict "checksum/settings" (include "broker.toml" . | sha256sum)) $own.podAnnotations | toJson }}
    spec:
      {{- include "serving.pod" $it | nindent 6 }}
      {{- if $sealed }}
      {{- include "aesmd.sidecar" $worker | trim | nindent 6 }}
      {{- end }}
      containers:
        - name: broker
          {{- if $own.upgradeDatabase }}
          command: [tini, --, sh, -c, 'strongroom upgrade >&2 && exec strongroom "$@"', sh]
          {{- end }}
          args:
            - serve
            - --no-worker
            {{- if $sealed }}
            - --backend={{ $worker.backend }}
            {{- else }}
            - --advertise={{ eq .Values.ipFamily "IPv6" | ternary "[$(POD_IP)]" "$(POD_IP)" }}:7443
            {{- end }}
            {{- include "serving.arguments" $it | nindent 12 }}
          {{- include "serving.container" $it | nindent 10 }}
          ports:
            - {name: api, containerPort: 7443}
            - {name: monitor, containerPort: 9464}
          {{- if $sealed }}
          resources: {{ include "sgx.resources" (dict "own" $own "worker" $worker) }}
          {{- else }}
          resources: {{ toJson $own.resources }}
          {{- end }}
          lifecycle:
            # Nodes go on sending new connections for a moment after a pod leaves the Service.
            preStop: {sleep: {seconds: 5}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /var/lib/strongroom/broker}
            - name: settings
              mountPath: /var/lib/strongroom/broker/broker.toml
              subPath: broker.toml
              readOnly: true
            - {name: settings, mountPath: /setup, readOnly: true}
            {{- range $file, $secret := $files }}
            {{- if $secret }}
            - name: {{ $file }}
              mountPath: /var/lib/strongroom/broker/{{ $file }}.json
              subPath: {{ $file }}.json
              readOnly: true
            {{- end }}
            {{- end }}
            {{- if $sealed }}
            {{- include "aesmd.mount" $worker | trim | nindent 12 }}
            {{- end }}
            {{- include "secret.mounts" . | trim | nindent 12 }}
      volumes:
        {{- include "scratch.volumes" $own | nindent 8 }}
        - name: settings
          configMap: {name: {{ include "part.name" $it | toJson }}}
        {{- range $file, $secret := $files }}
        {{- if $secret }}
        - name: {{ $file }}
          secret:
            secretName: {{ toJson $secret }}
            items: [{key: {{ $file }}.json, path: {{ $file }}.json}]
            defaultMode: 288  # 0440
        {{- end }}
        {{- end }}
        {{- if $sealed }}
        {{- include "aesmd.volumes" $worker | trim | nindent 8 }}
        {{- end }}
        {{- include "secret.volumes" . | trim | nindent 8 }}
{{- end }}
