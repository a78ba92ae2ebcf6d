# ray up cluster/aws.yaml, from the repository's root. Replace each CHANGE-ME first.
cluster_name: raytrain
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # that of the head's volume
  cache_stopped_nodes: false  # a stopped machine's disk would still be billed
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it trains nothing
    node_config:
      InstanceType: m6i.xlarge
      ImageId: CHANGE-ME  # Ubuntu 24.04 with NVIDIA's driver and the aws command
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 120}}
  l4:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      InstanceType: g6.xlarge
      ImageId: CHANGE-ME  # the same image
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}

file_mounts:
  ~/raytrain: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.venv, .python, .tools, .git, .env]
rsync_filter: [.gitignore]
setup_commands:
  - bash ~/raytrain/cluster/install-node.sh boto3

head_start_ray_commands:
  # Here, because the launcher leaves the setup out for a machine that it has set up before.
  # The id of an EBS volume that you made for raytrain's home. It outlives the cluster.
  - >-
    volume=CHANGE-ME;
    device=/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_${volume/-/};
    [ -e $device ] || aws ec2 attach-volume --region us-east-1 --volume-id $volume --device /dev/sdf
    --instance-id $(cloud-init query instance_id);
    bash ~/raytrain/cluster/mount-home.sh $device
  - raytrain down
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --head --num-cpus=0 --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - raytrain up --ray-address auto --port 8400
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
