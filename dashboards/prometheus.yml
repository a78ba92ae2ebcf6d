global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: raytrain
    authorization:
      credentials_file: token  # the service's, beside this file
    file_sd_configs:
      - files: [targets.json]
