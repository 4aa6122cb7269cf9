# Larder as a sidecar: each pod has its own cache on localhost:11211. Needs Kubernetes 1.29 or later.
#
# Replace the two images, and create the secret:
#   kubectl create secret generic larder --from-literal=MYSQL_URL=mysql://...
apiVersion: v1
kind: ConfigMap
metadata:
  name: larder
data:
  larder.toml: |
    memory = "256MiB"
    threads = 1
    listen = "localhost"     # the pod's own loopback: no other pod can read the cache
    http = "[${POD_IP}]:9150" # probes and metrics; it shows no keys or values

    [backend.db]
    type = "mysql"
    url = "${MYSQL_URL}"

    [route.users]
    key = "user:{id:int}"
    backend = "db"
    table = "users"
    select = "password"
    ttl = "5m"
    preload = true
    watch = true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 3
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9150"
    spec:
      initContainers:
        - name: larder
          image: registry.example.com/larder:0.1.0
          restartPolicy: Always # a sidecar: it starts before the application and stops after it
          args: [--config, /etc/larder/larder.toml]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
          envFrom:
            - secretRef: { name: larder }
          ports:
            - { name: larder-http, containerPort: 9150 }
          startupProbe:
            httpGet: { path: /healthz, port: 9150 }
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: 9150 }
          readinessProbe: # the pod gets no traffic until the first preload has ended, or has failed for 10 s
            httpGet: { path: /readyz, port: 9150 }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 320Mi }
            limits: { memory: 320Mi } # at least memory + 10% + 32 MiB
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: larder, mountPath: /etc/larder, readOnly: true }
      containers:
        - name: app
          image: registry.example.com/app:1.0.0
          env:
            - { name: CACHE_ADDRESS, value: "localhost:11211" }
      volumes:
        - name: larder
          configMap: { name: larder }
