# ray up cluster/own-machines.yaml, from the repository's root. Replace each CHANGE-ME first.
# The machines must run no other Ray, because the launcher restarts it on each.
cluster_name: raytrain

provider:
  type: local
  head_ip: CHANGE-ME
  worker_ips: [CHANGE-ME]  # all of them are always in use
auth:
  ssh_user: CHANGE-ME
  # The launcher copies this key to the head. Make one for the cluster alone: ssh-keygen -N "" -f ~/.ssh/raytrain
  ssh_private_key: ~/.ssh/raytrain

file_mounts:
  ~/raytrain: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.venv, .python, .tools, .git, .env]
rsync_filter: [.gitignore]
setup_commands:
  - bash ~/raytrain/cluster/install-node.sh
head_setup_commands:
  # raytrain's home. It must be on a local disk. `up --archive` keeps a copy elsewhere.
  - test -w /var/lib/raytrain || sudo install -d -o $USER /var/lib/raytrain

head_start_ray_commands:
  - raytrain down
  - ray stop
  # The newer autoscaler would count the head as one of the workers, and start one too few.
  - ulimit -n 65536; RAY_enable_autoscaler_v2=0 RAY_worker_niceness=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - raytrain up --ray-address auto --port 8400
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
