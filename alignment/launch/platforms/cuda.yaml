detect: [/dev/nvidiactl, /dev/dxg]
env:
  all: {CUDA_DEVICE_MAX_CONNECTIONS: null}  # it serialises streams, which hurts every other trainer
  megatron_tp: {CUDA_DEVICE_MAX_CONNECTIONS: 1}
determinism:
  all: {CUBLAS_WORKSPACE_CONFIG: ":4096:8", NCCL_ALGO: Ring, NVIDIA_TF32_OVERRIDE: 0}
runtime_args:
  docker: [--gpus=all]
  apptainer: [--nv]
