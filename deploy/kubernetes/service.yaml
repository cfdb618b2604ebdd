# Two replicas of the scheduler. Bring the image, a claim named `datasets`, and a token:
#   kubectl create secret generic dyncp-token --from-literal=token="$(openssl rand -hex 32)"
#
# A StatefulSet gives each replica a name. Ranks list them in one order, so a job gathers on one
# replica, and can pass over one that has another planner during an upgrade.
apiVersion: v1
kind: Service
metadata:
  name: dyncp
spec:
  clusterIP: None
  # A replica that is indexing or draining says so itself, which beats a failed DNS lookup.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: dyncp
  ports:
    - name: grpc
      port: 50051
    - name: metrics
      port: 9090
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dyncp
spec:
  serviceName: dyncp
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: dyncp
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dyncp
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: dyncp
      containers:
        - name: service
          image: dyncp:0.2.0
          args:
            - train=/data/train
            - --listen=0.0.0.0:50051
            - --health-listen=0.0.0.0:50052 # probes cannot speak TLS, should you add it
            - --metrics-listen=0.0.0.0:9090
            - --token-file=/secrets/token
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9090
          startupProbe:
            grpc:
              port: 50052
              service: liveness
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: # passes however long indexing takes
            grpc:
              port: 50052
              service: liveness
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe: # fails while starting and draining, which paces a rolling update
            grpc:
              port: 50052
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 8Gi # the default --work-gib 4, 2 for plans and calls, and 2 for the data
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: datasets
              mountPath: /data
              readOnly: true
            - name: token
              mountPath: /secrets
              readOnly: true
            - name: cache
              mountPath: /cache
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: datasets
          persistentVolumeClaim:
            claimName: datasets
            readOnly: true
        - name: token
          secret:
            secretName: dyncp-token
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dyncp
spec:
  minAvailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: dyncp
