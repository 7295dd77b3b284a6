# Gives the learner one GPU:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up
services:
  learner:
    image: troupe:cuda
    build: { context: .., dockerfile: deploy/Dockerfile, target: cuda }
    pull_policy: build
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
