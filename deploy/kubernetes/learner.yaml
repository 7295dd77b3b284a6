# A Job, because a run ends. A pod that replaces another resumes from the volume.
apiVersion: batch/v1
kind: Job
metadata:
  name: troupe-learner
spec:
  # The old pod holds the folder's lock until it is gone.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - { action: Ignore, onPodConditions: [{ type: DisruptionTarget, status: "True" }] }
      # A refusal would only be repeated.
      - { action: FailJob, onExitCodes: { operator: In, values: [2] } }
  template:
    metadata:
      labels: { app: troupe, role: learner }
    spec:
      restartPolicy: Never
      # Time to finish an update and save it.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: learner
          image: troupe:cuda
          args:
            - learner
            - --env=CartPole-v1
            - --stop-at-return=475
            - --device=cuda
            - --out=/runs/cartpole
            - "--listen=[::]:50051"
            - "--metrics-listen=[::]:9090"
            - --token-file=/secrets/token
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9090 }
          resources:
            requests: { cpu: 2, memory: 4Gi }
            limits: { nvidia.com/gpu: 1 }
          # gRPC probes cannot speak TLS: with --tls-cert, make them tcpSocket probes.
          startupProbe: { grpc: { port: 50051 }, periodSeconds: 5, failureThreshold: 120 }
          readinessProbe: { grpc: { port: 50051 }, timeoutSeconds: 5 }
          # Longer than timeout.learner, so that troupe's own supervisor acts first.
          livenessProbe: { grpc: { port: 50051 }, timeoutSeconds: 5, periodSeconds: 30, failureThreshold: 10 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: runs, persistentVolumeClaim: { claimName: troupe-runs } }
        - { name: secrets, secret: { secretName: troupe } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: troupe-learner
spec:
  selector: { app: troupe, role: learner }
  ports:
    - { name: grpc, port: 50051 }
    - { name: metrics, port: 9090 }
