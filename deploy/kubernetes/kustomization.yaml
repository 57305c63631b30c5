# Bring PostgreSQL and a broker, and make the secrets first. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: chatplate
resources:
  - namespace.yaml
  - network-policy.yaml
  - migrate.yaml
  - web.yaml
  - gpu-worker.yaml
  - hub-worker.yaml
  - scheduler.yaml
labels:
  - pairs: {app.kubernetes.io/name: chatplate}
    includeTemplates: true
# Where you pushed the images. The .invalid domain never resolves, so no stranger's image can be pulled by mistake.
images:
  - {name: chatplate-web, newName: registry.invalid/chatplate-web, newTag: your-tag}
  - {name: chatplate-worker, newName: registry.invalid/chatplate-worker, newTag: your-tag}
# Its name ends in a hash of the settings, so a change restarts the pods.
configMapGenerator:
  - name: chatplate
    literals:
      - CHATPLATE_SCAN=
      - CHATPLATE_BOT_MODE=dry-run
      - CHATPLATE_BOT_OPERATOR=
      - CHATPLATE_PUBLIC_URL=
      - CHATPLATE_PROXIES=0
      - CHATPLATE_PROBE_HOST=0.0.0.0
