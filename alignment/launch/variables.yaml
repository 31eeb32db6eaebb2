# The variables that do not depend on the platform. Each table maps a scope to names and values; null removes.

defaults:
  all: {OMP_NUM_THREADS: 1}  # ranks and sides run at once, and only a large model gains from more

backend:
  all:
    PYTHONUNBUFFERED: 1
    # Left by a launcher or a cluster that started the harness, these would join a worker to another job.
    RANK: null
    LOCAL_RANK: null
    WORLD_SIZE: null
    LOCAL_WORLD_SIZE: null
    MASTER_ADDR: null
    MASTER_PORT: null
    TORCHELASTIC_*: null
    PET_*: null
  paddle:
    PADDLE_TRAINER*: null
    PADDLE_ELASTIC_*: null
    PADDLE_MASTER: null
    PADDLE_NNODES: null
    PADDLE_CURRENT_ENDPOINT: null
    DISTRIBUTED_TRAINER_ENDPOINTS: null

determinism:
  all: {PYTHONHASHSEED: 0}
  torch: {NVTE_ALLOW_NONDETERMINISTIC_ALGO: 0, TORCH_COMPILE_DISABLE: 1, TORCHDYNAMO_DISABLE: 1}
  paddle: {FLAGS_cudnn_deterministic: 1, FLAGS_embedding_deterministic: 1}

# 1 or 0, as the side's use_accuracy_compatible says.
accuracy:
  torch: {USE_ACCURACY_COMPATIBLE: 1}
  paddle: {FLAGS_use_accuracy_compatible_kernel: 1}

# Inherited variables that can change a result. They are recorded, and they enter containers.
passthrough:
  [ATEN_*, BKCL_*, CUBLAS*, CUDA_DEVICE_*, CUDA_LAUNCH_BLOCKING, CUDA_MODULE_LOADING, CUDA_VISIBLE_DEVICES, CUDNN_*,
   DNNL_*, FLAGS_*, GLOO_*, GPU_MAX_HW_QUEUES, HIPBLASLT_*, HIP_*, HSA_*, KMP_*, MIOPEN_*, MKL_*, NCCL_*,
   NVIDIA_TF32_OVERRIDE, NVTE_*, OMP_*, ONEDNN_*, OPENBLAS_*, PLATFORM, PYTHONHASHSEED, PYTORCH_*, RCCL_*, ROCBLAS_*,
   ROCR_*, SKIP_CUDA_BUILD, TE_*, TORCHDYNAMO_*, TORCHINDUCTOR_*, TORCH_*, USE_ACCURACY_COMPATIBLE, XPU_*]

# These are recorded too, but name the host's files, so they stay outside containers.
search_paths: [PYTHONPATH, PYTHONHOME, LD_LIBRARY_PATH, LD_PRELOAD]
