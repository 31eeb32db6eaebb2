detect: [/dev/kfd]
hipblaslt: true
env:
  all: {CUDA_DEVICE_MAX_CONNECTIONS: null}
  megatron_tp: {CUDA_DEVICE_MAX_CONNECTIONS: 1}
determinism:
  all:
    ROCBLAS_DEFAULT_ATOMICS_MODE: 0
    NCCL_ALGO: Ring
    TE_HIPBLASLT_TUNING_RUN_COUNT: 0
    TE_HIPBLASLT_TUNING_ALGO_COUNT: 0
    HIPBLASLT_TUNING_OVERRIDE_FILE: null
devices: [/dev/kfd, /dev/dri]
runtime_args:
  apptainer: [--rocm]
