{{- /* Refuses values that do not go together, all at once and each with its fix. */}}
{{- define "lossd.check" }}
{{- $faults := list }}
{{- $name := include "lossd.name" . }}
{{- /* A StatefulSet adds 11 characters to its name, for a label of at most 63. */}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,50}[a-z0-9])?$" $name) }}
  {{- $faults = append $faults (printf "%q cannot name a Service and its Pods. Fix: start the release's name with a letter, leave out dots, and keep it to 46 characters." $name) }}
{{- end }}

{{- with .Values }}
{{- if not .image.repository }}
  {{- $faults = append $faults "image.repository is empty. Fix: build the Dockerfile, push the image, and name it there." }}
{{- end }}

{{- $authenticates := or .auth.tokenSecret .auth.clientCaSecret }}
{{- if not (or $authenticates .auth.allowUnauthenticated) }}
  {{- $faults = append $faults "Anyone could use or delete the tensors. Fix: set auth.tokenSecret or auth.clientCaSecret; or, on a network that you trust, auth.allowUnauthenticated." }}
{{- end }}
{{- if and $authenticates .auth.allowUnauthenticated }}
  {{- $faults = append $faults "auth.allowUnauthenticated has no effect beside a token or a client authority. Fix: drop one of them." }}
{{- end }}
{{- if not (or .auth.tlsSecret .auth.allowPlainText) }}
  {{- $faults = append $faults "Tokens and tensors would cross the network as plain text. Fix: set auth.tlsSecret; or, on a network that you trust, auth.allowPlainText." }}
{{- end }}
{{- if and .auth.tlsSecret .auth.allowPlainText }}
  {{- $faults = append $faults "auth.allowPlainText has no effect beside TLS. Fix: drop one of them." }}
{{- end }}
{{- if and .auth.clientCaSecret (not .auth.tlsSecret) }}
  {{- $faults = append $faults "auth.clientCaSecret needs TLS. Fix: set auth.tlsSecret too." }}
{{- end }}

{{- $resources := merge (dict) (.resources.requests | default dict) (.resources.limits | default dict) }}
{{- if hasKey $resources .gpus.resourceName }}
  {{- $faults = append $faults (printf "resources names %s. Fix: set gpus.count instead." .gpus.resourceName) }}
{{- end }}
{{- if ne (empty .load.files) (empty .load.volume) }}
  {{- $faults = append $faults "Only one of load.files and load.volume is set. Fix: set both, or neither." }}
{{- end }}

{{- if .autoscaling.enabled }}
  {{- if eq .mode "training" }}
    {{- $faults = append $faults "autoscaling would remove training servers that hold weights. Fix: turn it off, or set mode to stateless." }}
  {{- end }}
  {{- if or (lt (int .replicas) 1) (gt (int .replicas) (int .autoscaling.maxReplicas)) }}
    {{- $faults = append $faults "With autoscaling, replicas is the least number of Pods. Fix: set it from 1 to autoscaling.maxReplicas." }}
  {{- end }}
  {{- range .autoscaling.metrics }}
    {{- if and (eq (dig "resource" "target" "type" "" .) "Utilization") (not (get $resources (dig "resource" "name" "" .))) }}
      {{- $faults = append $faults (printf "autoscaling.metrics measures a share of the %s request, and there is none. Fix: set resources.requests.%[1]s." .resource.name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $owners := dict
  "--allow_unauthenticated" "set auth.allowUnauthenticated"
  "--data_dir" "set mode to training"
  "--http_listen" "drop it, since the probes expect port 9090"
  "--listen" "drop it, since the Service and the network policy expect port 50051"
  "--load" "set load.files"
  "--shutdown_delay" "set shutdown.delaySeconds, which the grace period allows for"
  "--tls_cert" "set auth.tlsSecret"
  "--tls_client_ca" "set auth.clientCaSecret"
  "--tls_key" "set auth.tlsSecret"
  "--token_file" "set auth.tokenSecret" }}
{{- range .extraArgs }}
  {{- $flag := splitList "=" . | first }}
  {{- with get $owners $flag }}
    {{- $faults = append $faults (printf "extraArgs has %s, which is the chart's to set. Fix: %s." $flag .) }}
  {{- end }}
{{- end }}
{{- range $label, $_ := include "lossd.selector" $ | fromYaml }}
  {{- if hasKey $.Values.podLabels $label }}
    {{- $faults = append $faults (printf "podLabels has %s, by which the Pods are selected. Fix: drop it." $label) }}
  {{- end }}
{{- end }}
{{- end }}

{{- with $faults }}
  {{- fail (printf "\n- %s" (join "\n- " .)) }}
{{- end }}
{{- end }}
