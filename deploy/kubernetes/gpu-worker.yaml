# One GPU for each replica. The sizes suit models of up to about 8B parameters on a 24 GB card.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-worker
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # there may be no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/component: gpu-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gpu-worker}
    spec:
      shareProcessNamespace: true  # so that the pod's first process reaps orphans
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gpu-worker
          image: chatplate-worker
          args: [worker, --queue=gpu, --probe-port=9100]
          envFrom: [{configMapRef: {name: chatplate}}, {secretRef: {name: chatplate-store}}]
          env:
            - name: CHATPLATE_HF_READ_TOKEN
              valueFrom: {secretKeyRef: {name: chatplate-hub-read, key: token, optional: true}}
            # Below the container's limit, so that the worker ends a job before the kernel ends the whole container.
            - {name: CHATPLATE_MEMORY_LIMIT, value: 28GiB}
            - {name: CHATPLATE_DISK_BUDGET, value: 100GiB}  # below the size of the data volume
          ports: [{name: probe, containerPort: 9100}]
          startupProbe: {httpGet: {path: /healthz, port: probe}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: probe}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /healthz, port: probe}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            requests: {cpu: "4", memory: 32Gi, ephemeral-storage: 120Gi, nvidia.com/gpu: 1}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: data, emptyDir: {sizeLimit: 115Gi}}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
