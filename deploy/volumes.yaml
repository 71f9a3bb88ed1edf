# Every pod mounts both, so each needs a storage class that offers ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: dlio-data}
spec:
  storageClassName: storage-under-test
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 200Gi}}
---
# Results and baselines. Keep them off the storage under test, so that its failure can still be reported.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: dlio-results}
spec:
  storageClassName: other-shared-storage
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 10Gi}}
