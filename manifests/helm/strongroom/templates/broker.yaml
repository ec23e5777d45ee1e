{{- $own := .Values.broker }}
{{- $it := dict "top" . "part" "broker" "own" $own }}
{{- if $own.settings.bases }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
data:
  broker.toml: {{ include "broker.toml" . | quote }}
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
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels:
        {{- include "part.selector" $it | nindent 8 }}
      {{- /* Settings are read at start, so a change to them must replace the pods. */}}
      annotations: {{ merge (dict "checksum/settings" (include "broker.toml" . | sha256sum)) $own.podAnnotations | toJson }}
    spec:
      {{- include "serving.pod" $it | nindent 6 }}
      containers:
        - name: broker
          {{- if $own.upgradeDatabase }}
          command: [tini, --, sh, -c, 'strongroom upgrade >&2 && exec strongroom "$@"', sh]
          {{- end }}
          args:
            - serve
            - --no-worker
            - --advertise={{ eq .Values.ipFamily "IPv6" | ternary "[$(POD_IP)]" "$(POD_IP)" }}:7443
            {{- include "serving.arguments" $it | nindent 12 }}
          {{- include "serving.container" $it | nindent 10 }}
          ports:
            - {name: api, containerPort: 7443}
            - {name: monitor, containerPort: 9464}
          resources: {{ toJson $own.resources }}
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
            {{- if $own.masterKeysSecret }}
            - name: master-keys
              mountPath: /var/lib/strongroom/broker/master-keys.json
              subPath: master-keys.json
              readOnly: true
            {{- end }}
            {{- include "secret.mounts" . | trim | nindent 12 }}
      volumes:
        {{- include "scratch.volumes" $own | nindent 8 }}
        - name: settings
          configMap: {name: {{ include "part.name" $it | toJson }}}
        {{- with $own.masterKeysSecret }}
        - name: master-keys
          secret:
            secretName: {{ toJson . }}
            items: [{key: master-keys.json, path: master-keys.json}]
            defaultMode: 288  # 0440
        {{- end }}
        {{- include "secret.volumes" . | trim | nindent 8 }}
{{- end }}
