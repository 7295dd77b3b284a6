# One learner and any number of actors. docs/deploy.md says how to make secrets/token.
#   docker compose -f deploy/compose.yaml up --scale actor=8
name: troupe

x-service: &service
  image: troupe:cpu
  restart: on-failure:5
  secrets: [token]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

services:
  learner:
    <<: *service
    # The actor service builds the image. Two builds of one tag would race.
    pull_policy: never
    command: >-
      learner --listen [::]:50051 --token-file /run/secrets/token
      --out /runs/${RUN:-cartpole} ${OPTIONS:---env CartPole-v1 --stop-at-return 475}
    volumes: [runs:/runs]
    # Time to finish an update and save it.
    stop_grace_period: 2m

  actor:
    <<: *service
    build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }
    command: actor --learner learner:50051 --token-file /run/secrets/token
    deploy: { replicas: 3 }

networks:
  default: { internal: true }

secrets:
  token: { file: secrets/token }

volumes:
  runs:
