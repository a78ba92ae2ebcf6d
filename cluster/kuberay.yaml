# kubectl apply -f cluster/kuberay.yaml, once the KubeRay operator is installed.
# Replace `image` with the one that you built from cluster/Dockerfile, and make the token first:
#   kubectl create secret generic raytrain-ray-token --from-literal=token=$(openssl rand -hex 32)
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raytrain-home
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 200Gi
---
# The autoscaler runs in another container, so raytrain is told here what it can add.
# Keep this in step with workerGroupSpecs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: raytrain-nodes
data:
  nodes.yaml: |
    available_node_types:
      gpu: {resources: {CPU: 4, GPU: 1}, max_workers: 4}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raytrain
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
    env:
      - &auth-mode {name: RAY_AUTH_MODE, value: token}
      - &auth-token
        name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: {name: raytrain-ray-token, key: token}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # it trains nothing
    template:
      spec:
        restartPolicy: Never  # the operator makes a new pod instead
        terminationGracePeriodSeconds: 660  # running runs checkpoint first
        securityContext:
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: head
            image: &image raytrain:0.2.0
            env:
              - *auth-mode
              - *auth-token
              - &niceness {name: RAY_worker_niceness, value: "0"}
              - {name: RAY_enable_autoscaler_v2, value: "1"}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            lifecycle:
              postStart:
                exec:
                  command:
                    - bash
                    - -c
                    - |
                      for _ in $(seq 30); do
                        raytrain up --ray-address auto --port 8400 --autoscaling-config /etc/raytrain/nodes.yaml && exit
                        sleep 5
                      done
                      exit 1
              preStop:
                exec:
                  command: [raytrain, down]
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "4", memory: 8Gi}
            volumeMounts:
              - {name: home, mountPath: /var/lib/raytrain}
              - {name: nodes, mountPath: /etc/raytrain}
        volumes:
          - name: nodes
            configMap: {name: raytrain-nodes}
          - name: home
            persistentVolumeClaim: {claimName: raytrain-home}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 660
          containers:
            - name: worker
              image: *image
              env:
                - *auth-mode
                - *auth-token
                - *niceness
                # How long Ray lets its runs checkpoint after SIGTERM.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "600"}
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
