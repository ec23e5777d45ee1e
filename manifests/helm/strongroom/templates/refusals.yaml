{{- /* Values that are each well formed, and cannot work together. */}}
{{- $broker := .Values.broker }}
{{- $worker := .Values.worker }}
{{- $sgx := eq $worker.backend "sgx" }}
{{- if eq .Values.simulation $sgx }}
{{- fail "Brokers trust either a simulated root or Intel's. Use worker.backend sgx, or `simulation: true` with process or direct." }}
{{- end }}
{{- if and $sgx (ne $worker.jail "bubblewrap") }}
{{- fail "The sgx backend needs worker.jail bubblewrap." }}
{{- end }}
{{- if and $worker.sandbox (not $worker.runtimeClassName) }}
{{- fail "worker.sandbox needs worker.runtimeClassName, or nothing would be around the worker." }}
{{- end }}
{{- if and (eq $worker.jail "none") (not $worker.sandbox) }}
{{- fail "worker.jail none leaves an agent beside the worker's files. It needs a worker.sandbox: see kata.yaml and gvisor.yaml." }}
{{- end }}
{{- if and (eq $worker.sandbox "gvisor") (ne $worker.jail "none") }}
{{- fail "gVisor has no SGX, no Landlock and no pod user namespaces. Use simulation.yaml and then gvisor.yaml, or use Kata." }}
{{- end }}
{{- if and (eq $worker.sandbox "kata") $sgx (not $worker.aesmd.image) }}
{{- fail "The node's AESM socket does not reach into Kata's virtual machine. Set worker.aesmd.image." }}
{{- end }}
{{- if and (hasSuffix "MiB" $worker.sgx.epcResource) (ne $worker.sgx.epcUnit "MiB") }}
{{- fail "By its name, worker.sgx.epcResource counts MiB, so no node could give that many bytes. Set worker.sgx.epcUnit to MiB." }}
{{- end }}
{{- if hasSuffix ".socket" $worker.aesmd.hostPath }}
{{- fail "worker.aesmd.hostPath is the folder that has aesm.socket, since AESM makes the socket again when it restarts." }}
{{- end }}
{{- if or (hasKey $broker.settings "listen") (hasKey $broker.settings "drain_seconds") }}
{{- fail "The chart sets listen and drain_seconds. Take them out of broker.settings, and use broker.drainSeconds." }}
{{- end }}
{{- range list $broker.settings.database.url ($broker.settings.gateway_proxy | default "") }}
{{- if regexMatch "://[^/@]*:[^/]*@|password=" . }}
{{- fail "A URL in broker.settings has a password, which a ConfigMap would show. Use database.password_file, and a proxy that needs none." }}
{{- end }}
{{- end }}
{{- if and (not $broker.settings.bases) (lookup "apps/v1" "Deployment" .Release.Namespace (include "part.name" (dict "top" . "part" "broker"))) }}
{{- fail "broker.settings.bases is empty, so this upgrade would delete the brokers and workers. Give the bases.yaml that setup printed." }}
{{- end }}
{{- if and $worker.aesmd.image (not (and $sgx $worker.aesmd.configMap)) }}
{{- fail "worker.aesmd.image needs worker.backend sgx and worker.aesmd.configMap." }}
{{- end }}
{{- if and (eq (include "broker.custody" .) "file") $broker.settings.bases (not $broker.masterKeysSecret) }}
{{- fail "Under file custody, brokers need broker.masterKeysSecret. Make it from the setup pod's master-keys.json first, as this upgrade would delete that pod." }}
{{- end }}
{{- with $broker.settings.sealed }}
{{- if or $broker.settings.custody $broker.masterKeysSecret }}
{{- fail "A sealed broker's custody is its stewards. Take out broker.settings.custody and broker.masterKeysSecret." }}
{{- end }}
{{- if or $broker.autoscaling.enabled $broker.upgradeDatabase }}
{{- fail "One sealed broker serves at a time, and upgrades its own database. Turn off broker.autoscaling and broker.upgradeDatabase." }}
{{- end }}
{{- if not (hasPrefix "/" (.public_cas | default "")) }}
{{- fail "broker.settings.sealed.public_cas must be an absolute path. Add sealed.yaml, which names the image's CAs." }}
{{- end }}
{{- if and $broker.settings.bases (not .first_key) }}
{{- fail "These bases are not a sealed broker's, and an ordinary broker is never converted. Give the release.yaml that setup printed." }}
{{- end }}
{{- if and .release (ne $broker.releaseImage $.Values.image) }}
{{- fail "The release was built from another image, so the new pods would not start. Set broker.settings.sealed.release to \"\", and run setup to build the next." }}
{{- end }}
{{- if and $.Values.simulation .release (not $broker.simulationSecret) }}
{{- fail "A simulated sealed broker needs broker.simulationSecret. Make it from the setup pod's simulation.json first, as this upgrade would delete that pod." }}
{{- end }}
{{- if and $sgx (ne $broker.jail "bubblewrap") }}
{{- fail "On SGX, a sealed broker needs broker.jail bubblewrap." }}
{{- end }}
{{- if and $sgx (not $broker.settings.collateral_source) }}
{{- fail "On SGX, a sealed broker needs broker.settings.collateral_source, for the quote that its stewards verify." }}
{{- end }}
{{- if and $sgx (contains `kubernetes.io/sgx","operator":"DoesNotExist"` (toJson $broker.affinity)) }}
{{- fail "broker.affinity keeps brokers off the nodes with SGX, which a sealed one needs. Add sealed.yaml." }}
{{- end }}
{{- end }}
{{- $private := concat $broker.secrets (list $broker.envSecret $broker.masterKeysSecret $broker.simulationSecret) | compact }}
{{- if or (has $worker.tokenSecret $private) (has $worker.envSecret $private) }}
{{- fail "Workers are not trusted, so they cannot share a Secret with brokers." }}
{{- end }}
{{- range $part, $own := pick .Values "broker" "worker" }}
{{- if and $own.autoscaling.enabled (gt (int $own.replicas) (int $own.autoscaling.maxReplicas)) }}
{{- fail (printf "%s.replicas is the least that autoscaling keeps, so it cannot be above %s.autoscaling.maxReplicas." $part $part) }}
{{- end }}
{{- end }}
