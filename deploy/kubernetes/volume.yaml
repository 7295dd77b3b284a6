# It is no part of the kustomization, so that `kubectl delete -k` leaves the runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: troupe-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 10Gi }
