apiVersion: 1
providers:
  - name: raytrain
    type: file
    options:
      path: $RAYTRAIN_BOARDS
