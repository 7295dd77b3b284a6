# A Job, because actors exit 0 when the run ends. `parallelism` may be changed while it runs.
apiVersion: batch/v1
kind: Job
metadata:
  name: troupe-actors
spec:
  parallelism: 3
  backoffLimit: 100
  podFailurePolicy:
    rules:
      - { action: Ignore, onPodConditions: [{ type: DisruptionTarget, status: "True" }] }
  template:
    metadata:
      labels: { app: troupe, role: actor }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: actor
          image: troupe:cpu
          args: [actor, "--learner=troupe-learner:50051", --token-file=/secrets/token]
          resources:
            requests: { cpu: 1, memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: secrets, secret: { secretName: troupe } }
        - { name: tmp, emptyDir: {} }
