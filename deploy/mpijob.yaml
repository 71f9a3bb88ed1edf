# One run under Kubeflow's MPI Operator, which adds the Service and the ssh key. It needs volumes.yaml.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: dlio-mpi}
spec:
  podSelector: {matchLabels: {app: dlio-mpi}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: dlio-mpi}}}]  # on any port, as MPI picks its own
---
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: dlio-mpi}
spec:
  mpiImplementation: MPICH
  slotsPerWorker: 1
  sshAuthMountPath: /home/dlio/.ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy: {backoffLimit: 0, activeDeadlineSeconds: 14400, cleanPodPolicy: Running}
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template:
        metadata:
          labels: {app: dlio-mpi}
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: launcher
              image: registry.example.com/dlio-ssh
              command:  # DNS can lag behind a ready worker, and ssh does not ask twice
                - sh
                - -c
                - for line in `cat $HYDRA_HOST_FILE`; do until getent hosts ${line%:*}; do sleep 1; done; done; exec "$@"
                - sh
              args:
                - mpiexec
                - -localhost=$(POD_IP)  # the workers call back, maybe before this pod is in DNS
                - dlio_benchmark
                - workload=llama3_8b
                - workload.run.scale=0.05
                - workload.checkpoint.checkpoint_folder=/data/mpijob
                - hydra.run.dir=/results/$(POD_NAME)
              env:  # mpiexec hands these to every rank, so NODE_NAME must not be among them
                - name: POD_NAME
                  valueFrom: {fieldRef: {fieldPath: metadata.name}}
                - name: POD_IP
                  valueFrom: {fieldRef: {fieldPath: status.podIP}}
                - {name: MPIR_CVAR_CH4_NETMOD, value: ofi}  # plain TCP needs no device in the pod
                - {name: FI_PROVIDER, value: tcp}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
    Worker:
      replicas: 4
      restartPolicy: Never
      template:
        metadata:
          labels: {app: dlio-mpi, role: worker}
        spec:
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
                - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: dlio-mpi, role: worker}}}
          containers:
            - name: worker
              image: registry.example.com/dlio-ssh
              command: [/usr/sbin/sshd, -De, -o, SetEnv=NODE_NAME=$(NODE_NAME)]  # a login gets none of the pod's variables
              env:
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              readinessProbe: {tcpSocket: {port: 2222}}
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
