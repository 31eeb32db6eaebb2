# KunlunXin's Torch presents its devices as CUDA ones and its collectives as nccl, but takes none of CUDA's variables.
detect: [/dev/xpuctrl]
defaults:
  all:
    PLATFORM: kunlunxin
    TE_FL_SKIP_CUDA: 1
    TE_FL_PREFER: vendor
    SKIP_CUDA_BUILD: 1
    NVTE_WITH_CUDA: 0
    NVTE_WITH_MACA: 0
    TE_WITH_NCCL: 0
    NCCL_ALGO: Ring
argument_defaults:
  megatron: {no_shared_fs: false}
devices: [/dev/xpu*]
