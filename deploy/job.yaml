# One run, with one rank on each of four nodes. It needs volumes.yaml and the Secret `dlio`: see docs/kubernetes.md.
apiVersion: v1
kind: Service
metadata: {name: dlio}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: dlio}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: dlio}
spec:
  podSelector: {matchLabels: {app: dlio}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: dlio}}}]  # on any port, as MPI picks its own
---
apiVersion: batch/v1
kind: Job
metadata: {name: dlio}
spec:
  completionMode: Indexed
  completions: 4  # the same as parallelism and WORLD_SIZE
  parallelism: 4
  backoffLimitPerIndex: 0  # no retries. backoffLimit would also delete the other pods, and their logs, at a failure
  activeDeadlineSeconds: 14400
  template:
    metadata:
      labels: {app: dlio}
    spec:
      subdomain: dlio
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001  # remove it for a volume that holds other files: Kubernetes may change their group
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: dlio}}}
      containers:
        - name: dlio
          image: registry.example.com/dlio
          command: [dlio_benchmark]
          args:
            - workload=llama3_8b
            - workload.run.scale=0.05
            - workload.checkpoint.checkpoint_folder=/data/job
            - hydra.run.dir=/results/$(JOB_NAME)-$(JOB_UID)  # new for each Job, and the same in all its pods
          env:
            - name: JOB_NAME
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: JOB_UID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
            - name: RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: WORLD_SIZE, value: "4"}
            - {name: MASTER_ADDR, value: $(JOB_NAME)-0.dlio}
            - {name: MASTER_PORT, value: "29500"}
            - name: DLIO_JOB_SECRET
              valueFrom: {secretKeyRef: {name: dlio, key: secret}}
          resources: {requests: {cpu: "2", memory: 1Gi}}  # no CPU limit, as throttling would pass for slow storage
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: results, mountPath: /results}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: dlio-data}}
        - {name: results, persistentVolumeClaim: {claimName: dlio-results}}
        - {name: tmp, emptyDir: {}}
