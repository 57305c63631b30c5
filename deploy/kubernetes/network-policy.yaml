# Only the web app takes connections from anywhere. Probe ports are open to the namespace where Prometheus runs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chatplate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: chatplate}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
    - ports: [{port: probe}]
      from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
