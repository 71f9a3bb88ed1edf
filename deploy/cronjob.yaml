# `dlio gate` each night. It needs volumes.yaml, the Secret `dlio` and a baseline: see docs/kubernetes.md.
apiVersion: v1
kind: Service
metadata: {name: dlio-gate}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: dlio-gate}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: dlio-gate}
spec:
  podSelector: {matchLabels: {app: dlio-gate}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: dlio-gate}}}]  # on any port, as MPI picks its own
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: dlio-gate}
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600  # a missed night is not made up under the day's load
  failedJobsHistoryLimit: 7
  jobTemplate:
    spec:
      completionMode: Indexed
      completions: 4  # the same as parallelism and WORLD_SIZE
      parallelism: 4
      backoffLimitPerIndex: 0  # no retries. backoffLimit would also delete the other pods, and their logs, at a failure
      activeDeadlineSeconds: 7200
      template:
        metadata:
          labels: {app: dlio-gate}
        spec:
          subdomain: dlio-gate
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
                - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: dlio-gate}}}
          containers:
            - name: dlio
              image: registry.example.com/dlio
              command:
                - sh
                - -c
                - exec dlio gate nightly ${RECORD:+"$@" --record} --baselines /results/baselines --results /results/$(JOB_NAME)
                - sh
              args:  # used only with RECORD set. The nightly runs take their workload from the baseline
                - workload=llama3_8b
                - workload.run.scale=0.05
                - workload.checkpoint.checkpoint_folder=/data/gate
              env:
                - name: JOB_NAME
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
                - name: RANK
                  valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                - {name: WORLD_SIZE, value: "4"}
                - {name: MASTER_ADDR, value: $(JOB_NAME)-0.dlio-gate}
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
