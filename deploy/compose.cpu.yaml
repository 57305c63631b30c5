# For a machine with no GPU: docker compose --file compose.yaml --file compose.cpu.yaml up --build --wait
services:
  gpu-worker:
    build:
      args:
        PIP_EXTRA_INDEX_URL: ${TORCH_CPU_INDEX:-}
    deploy: !reset null
