{{- /* A base is made from the Python that runs `init`, so that has to happen in the image. */}}
{{- $own := .Values.broker }}
{{- $it := dict "top" . "part" "setup" "own" $own }}
{{- $sealed := $own.settings.sealed }}
{{- if include "needs.setup" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
data:
  cluster.toml: {{ include "toml" (pick $own.settings "database" "s3") | quote }}
  {{- if $sealed }}
  broker.toml: {{ include "broker.toml" . | quote }}
  release.py: {{ .Files.Get "files/release.py" | quote }}
  {{- else }}
  custody.toml: {{ include "toml" (dict "custody" ($own.settings.custody | default dict)) | quote }}
  {{- end }}
  run: |
    # Prints the values that the brokers need. After a failure, it can be run again.
    set -eu
    export STRONGROOM_JAIL={{ $own.jail }}
    {{- if not $own.settings.bases }}
    settings=$STRONGROOM_HOME/broker/broker.toml
    [ -e "$settings" ] || strongroom init {{ .Values.simulation | ternary "--simulation" "--gramine" }} \
        {{- with $sealed }}
        --stewards '{{ join "," .stewards }}' {{ with .threshold }}--threshold {{ toJson . }}{{ end }} \
        {{- else }}
        --custody /setup/custody.toml \
        {{- end }}
        --listen '{{ include "any.address" . }}:7443'
        {{- range include "broker.hosts" . | fromJsonArray }} --host '{{ . }}'{{ end }} >{{ empty $sealed | ternary "&2" "/dev/null" }}
    grep -q '^\[database\]' "$settings" || strongroom cluster move /setup/cluster.toml >&2
    {{- end }}
    {{- if $sealed }}
    # The release that `init` built lacks the chart's settings, so nobody is told of it.
    rm -rf "$STRONGROOM_HOME/broker/releases"
    python /setup/release.py {{ squote .Values.image }}
    {{- else }}
    {{- include "print.bases" . | nindent 4 }}
    {{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "part.metadata" $it | nindent 2 }}
  annotations: {{ toJson $own.podAnnotations }}
spec:
  {{- include "pod.spec" $it | nindent 2 }}
  {{- if $sealed }}
  {{- include "pod.jailing" $it | nindent 2 }}
  {{- end }}
  serviceAccountName: {{ include "part.name" (dict "top" . "part" "broker") | toJson }}
  containers:
    - name: setup
      image: {{ toJson .Values.image }}
      command: [tini, --, sleep, infinity]
      {{- include "container.environment" $it | trim | nindent 6 }}
      securityContext:
        {{- include (empty $sealed | ternary "container.unprivileged" "container.jailing") $it | trim | nindent 8 }}
      resources: {{ toJson $own.resources }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: state, mountPath: /var/lib/strongroom}
        - {name: setup, mountPath: /setup, readOnly: true}
        {{- include "secret.mounts" . | trim | nindent 8 }}
  volumes:
    # In memory, as the first admin's key is here.
    - name: state
      emptyDir: {medium: Memory, sizeLimit: 1Gi}
    - name: tmp
      emptyDir: {sizeLimit: {{ toJson $own.scratch }}}
    - name: setup
      configMap: {name: {{ include "part.name" $it | toJson }}}
    {{- include "secret.volumes" . | trim | nindent 4 }}
{{- end }}
