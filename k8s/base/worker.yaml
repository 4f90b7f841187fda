# A StatefulSet, so that each worker keeps its copy of the model, and its prompt store, on ordinary ReadWriteOnce storage.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bonsaiq-worker
  labels: {app.kubernetes.io/component: worker}
spec:
  replicas: 2
  serviceName: bonsaiq-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set variables named BONSAIQ_*
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: worker}
      # Far more than --drain-timeout: the last worker of a version finishes every reply that has begun.
      terminationGracePeriodSeconds: 1800
      initContainers:
        - name: pull
          image: bonsaiq
          args: [pull]
          envFrom:
            - configMapRef: {name: bonsaiq-worker}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {cpu: "1", memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: worker
          image: bonsaiq
          args:
            - worker
            - --metrics-host=0.0.0.0
            - --metrics-port=9100
            - --drain-timeout=120
            - --log-format=json
            - --data-dir=/data
          envFrom:
            - configMapRef: {name: bonsaiq-worker}
          env:
            - name: BONSAIQ_REDIS_URL
              valueFrom:
                secretKeyRef: {name: bonsaiq-redis, key: BONSAIQ_REDIS_URL}
            - name: BONSAIQ_CACHE_STORE_SECRET
              valueFrom:
                secretKeyRef: {name: bonsaiq-redis, key: BONSAIQ_CACHE_STORE_SECRET, optional: true}
            - {name: HF_HUB_OFFLINE, value: "1"}
          ports:
            - {name: metrics, containerPort: 9100}
          startupProbe:
            httpGet: {path: /startupz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 10  # a stuck worker cannot drain
          # The worker takes its threads and its memory plan from the limits. Whole CPUs, with requests equal to
          # limits, get cores of their own under the kubelet's static CPU policy.
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}  # two revisions of Bonsai 2 27B; it cannot be changed later
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 24Gi}  # the prompt store's default size, and the tenth that it leaves free
---
apiVersion: v1
kind: Service
metadata:
  name: bonsaiq-worker
  labels: {app.kubernetes.io/component: worker}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: worker}
  ports:
    - {name: metrics, port: 9100, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bonsaiq-worker
  labels: {app.kubernetes.io/component: worker}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
