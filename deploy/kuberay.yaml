# A Ray cluster that grows from no GPUs, and the API beside it. See docs/deployment.md.
# It expects the image `stabgap:0.1.0`, the volume claims `stabgap-data` and `stabgap-cache`, and
# the secrets
#   stabgap-ray: RAY_AUTH_TOKEN, and the artifact store's keys
#   stabgap-api: STABGAP_TOKEN, STABGAP_DATABASE_URL, STABGAP_SQL_URL, STABGAP_ARTIFACTS
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: stabgap
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    # Not by envFrom: the operator's init container, which waits for the head, copies only env.
    env: &env
      - { name: RAY_AUTH_MODE, value: token }
      - name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: { name: stabgap-ray, key: RAY_AUTH_TOKEN }
      - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
  headGroupSpec:
    rayStartParams: { num-cpus: "0", num-gpus: "0" }
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: stabgap:0.1.0
            env: *env
            resources:
              limits: { cpu: "2", memory: 4Gi }
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: { object-store-memory: "104857600" }
      template:
        spec:
          restartPolicy: Never
          # So that the image's user can write to the volumes.
          securityContext: { fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
          containers:
            - name: ray-worker
              image: stabgap:0.1.0
              env: *env
              envFrom:
                - secretRef: { name: stabgap-ray }
              resources:
                limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
              volumeMounts:
                - { name: data, mountPath: /srv/data }
                # Hashes of the data, decoded images and pretrained weights outlive the pod here.
                - { name: cache, mountPath: /home/stabgap/.cache }
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: stabgap-data }
            - name: cache
              persistentVolumeClaim: { claimName: stabgap-cache }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stabgap-api
spec:
  replicas: 2
  selector:
    matchLabels: { app: stabgap-api }
  template:
    metadata:
      labels: { app: stabgap-api }
    spec:
      initContainers:
        - name: migrate
          image: stabgap:0.1.0
          command: [stabgap, db, upgrade]
          envFrom:
            - secretRef: { name: stabgap-api }
      containers:
        - name: api
          image: stabgap:0.1.0
          env:
            - { name: RAY_AUTH_MODE, value: token }
            - { name: STABGAP_RAY_ADDRESS, value: "stabgap-head-svc:6379" }
            - { name: STABGAP_DATA_ROOT, value: /srv/data }
          envFrom:
            - secretRef: { name: stabgap-ray }
            - secretRef: { name: stabgap-api }
          # Not /readyz: results stay readable, and specs are accepted, while Ray is away.
          readinessProbe:
            httpGet: { path: /healthz, port: 8000 }
---
apiVersion: v1
kind: Service
metadata:
  name: stabgap-api
spec:
  selector: { app: stabgap-api }
  ports:
    - port: 8000
