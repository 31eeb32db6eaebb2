"""From a module to a line of code: two sides' traces of operations, paired by value. It knows no model.

Both sides run up to the finding's step from identical inputs, and record each operation near the origin. A value is
shared if the other side computed the same numbers, in any order, in any pieces and on any rank. The search walks back
from the tensor that differs to shared values, so a fused kernel and its separate steps count as equal. A side's places
are its first operation after the last shared value, and the moves, masks, indices and factors that feed it.

A place is the line that called the operation. In the backward pass it is the forward line that made the node, a line of
a custom backward or hook, or a `detach` that only one side has. For a Python float outside the modules, such as a clip
factor, it is the line that computed it. For a kernel, or a framework's own Python code, it is the call.

If no hypothesis has proved a cause, the paired operations may give one, in float64 only: `activation`, `operation`,
`mask`, `narrow-dtype`, `constant`, `factor` or `operand`.

A fault that repeats across layers is traced in the first and the last. A run traces at most 48 origins and 200,000
operations, and keeps 512 MiB of values on each rank. A result of over a million elements is sampled by value. Pairing
stops after two minutes of CPU time. Code that `torch.compile` would fuse is traced as separate operations.
"""
