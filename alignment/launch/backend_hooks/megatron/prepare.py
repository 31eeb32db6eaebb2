from alignment.launch.agents.dependencies import put_own_cudnn_first, require

require("torch", "megatron.core", "mcore_bridge", "swift")
put_own_cudnn_first()
