env:
  all: {CUDA_DEVICE_MAX_CONNECTIONS: null}
  megatron_tp: {CUDA_DEVICE_MAX_CONNECTIONS: 1}  # Megatron looks for it under sequence parallel, on any device
