# One machine, with all of its GPUs. Without any, remove `deploy`.
# All three listen on the machine's loopback: the service on 8400, Prometheus on 9090 and Grafana on 3000.
# Those two take the user admin, and the password that `raytrain monitor --password` prints in the first.
services:
  raytrain:
    build:
      context: ..
      dockerfile: cluster/Dockerfile
    image: raytrain
    command: [raytrain, up, --foreground, --port, "8400"]
    network_mode: host
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8400/api/v1/health"]
      start_period: 1m
    init: true
    restart: unless-stopped
    shm_size: 2gb
    stop_grace_period: 11m  # running runs checkpoint first
    working_dir: /specs
    volumes:
      - home:/var/lib/raytrain
      - ${RAYTRAIN_SPECS:-../examples}:/specs:ro
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  password:
    image: raytrain
    pull_policy: never  # it is the one that is built above
    entrypoint: [sh, -c, "raytrain monitor --password >/dev/null"]
    network_mode: none
    depends_on:
      raytrain: {condition: service_healthy}
    volumes:
      - home:/var/lib/raytrain

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.config.file=/etc/prometheus/web.yml
      - --web.listen-address=127.0.0.1:9090
    user: root  # the token is readable by its owner alone, and the image's folder by another user
    network_mode: host
    restart: unless-stopped
    depends_on:
      password: {condition: service_completed_successfully}
    volumes:
      - prometheus:/prometheus
      - ../dashboards/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ../dashboards/targets.json:/etc/prometheus/targets.json:ro
      - {type: volume, source: home, target: /etc/prometheus/token, read_only: true, volume: {subpath: home/token}}
      - {type: volume, source: home, target: /etc/prometheus/web.yml, read_only: true, volume: {subpath: home/monitor/web.yml}}

  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    restart: unless-stopped
    user: "1000:0"  # the password is readable by its owner alone
    depends_on:
      password: {condition: service_completed_successfully}
    env_file: ../dashboards/grafana/settings.env
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/password
      GF_PATHS_PROVISIONING: /raytrain/provisioning
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /raytrain/boards/cluster.json
      RAYTRAIN_BOARDS: /raytrain/boards
      RAYTRAIN_PROMETHEUS: http://127.0.0.1:9090
    volumes:
      - ../dashboards/grafana:/raytrain:ro
      - {type: volume, source: home, target: /run/secrets/password, read_only: true, volume: {subpath: home/monitor/password}}

volumes:
  home:
  prometheus:
