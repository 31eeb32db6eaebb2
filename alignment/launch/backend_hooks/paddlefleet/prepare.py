from alignment.launch.agents.dependencies import put_own_cudnn_first, require

require("paddle", "paddleformers")
require("paddlefleet", remedy="it is not on PyPI; add it with `align pin`, or set ALIGN_PADDLE_PYTHON")
put_own_cudnn_first()
