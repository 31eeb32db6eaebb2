from alignment.launch.agents.dependencies import put_own_cudnn_first, require

require("torch", "transformers")
put_own_cudnn_first()
