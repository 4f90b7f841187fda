# A Deployment, since the model is small enough to fetch at each start, and an encoder stores no prompts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bonsaiq-embedder
  labels: {app.kubernetes.io/name: bonsaiq, app.kubernetes.io/component: embedder}
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/component: embedder}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bonsaiq, app.kubernetes.io/component: embedder}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set variables named BONSAIQ_*
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: pull
          image: bonsaiq  # kustomization.yaml gives both containers the API's image
          args: [pull]
          envFrom:
            - configMapRef: {name: bonsaiq-embedder}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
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
            - --drain-timeout=20
            - --log-format=json
            - --cache-store=none
          envFrom:
            - configMapRef: {name: bonsaiq-embedder}
          env:
            - name: BONSAIQ_REDIS_URL
              valueFrom:
                secretKeyRef: {name: bonsaiq-redis, key: BONSAIQ_REDIS_URL}
            - {name: HF_HUB_OFFLINE, value: "1"}
          ports:
            - {name: metrics, containerPort: 9100}
          startupProbe:
            httpGet: {path: /startupz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 10  # a stuck worker cannot drain
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: redis-tls, mountPath: /etc/redis-tls, readOnly: true}
      volumes:
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: redis-tls  # for components/external-redis
          secret: {secretName: bonsaiq-redis-tls, optional: true}
