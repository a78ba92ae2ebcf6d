# ray up cluster/gcp.yaml, from the repository's root. Replace each CHANGE-ME first.
cluster_name: raytrain
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: CHANGE-ME
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it trains nothing
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 120
            sourceImage: CHANGE-ME  # Ubuntu 24.04 with NVIDIA's driver
        # A disk that you made for raytrain's home. It outlives the cluster.
        - source: projects/CHANGE-ME/zones/us-central1-a/disks/raytrain-home
          deviceName: raytrain-home
          autoDelete: false
          type: PERSISTENT
  l4:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-4
      scheduling: {onHostMaintenance: TERMINATE}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: CHANGE-ME  # the same image

file_mounts:
  ~/raytrain: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.venv, .python, .tools, .git, .env]
rsync_filter: [.gitignore]
setup_commands:
  - bash ~/raytrain/cluster/install-node.sh google-api-python-client

head_start_ray_commands:
  # Here, because the launcher leaves the setup out for a machine that it has set up before.
  - bash ~/raytrain/cluster/mount-home.sh /dev/disk/by-id/google-raytrain-home
  - raytrain down
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --head --num-cpus=0 --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - raytrain up --ray-address auto --port 8400
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
