from alignment.launch.agents.dependencies import put_own_cudnn_first, require

require("paddle", "paddleformers")
put_own_cudnn_first()
