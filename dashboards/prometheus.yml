# For a service that was started with `raytrain up --port 8400`.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: raytrain
    authorization:
      credentials_file: token  # beside this file, once it is copied to raytrain's home
    static_configs:
      - targets: ["127.0.0.1:8400"]
