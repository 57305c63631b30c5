# The only holder of the write token. It runs no model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hub-worker
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: hub-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: hub-worker}
    spec:
      shareProcessNamespace: true  # so that the pod's first process reaps orphans
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: hub-worker
          image: chatplate-web
          args: [worker, --queue=hub, --probe-port=9100]
          envFrom: [{configMapRef: {name: chatplate}}, {secretRef: {name: chatplate-store}}]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: chatplate-hub-write, key: token, optional: true}}
          ports: [{name: probe, containerPort: 9100}]
          startupProbe: {httpGet: {path: /healthz, port: probe}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: probe}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /healthz, port: probe}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: data, emptyDir: {sizeLimit: 1Gi}}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
