# One machine, with all of its GPUs. Without any, remove `deploy`.
services:
  raytrain:
    build:
      context: ..
      dockerfile: cluster/Dockerfile
    image: raytrain
    hostname: raytrain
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

volumes:
  home:
