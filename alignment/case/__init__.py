"""Case files, and the checkpoint, batches and taps that follow from one.

A checkpoint must fill the model exactly. These tensors may be left over: layers beyond those trained, MTP when it is
off, copies of tied or shared weights, an indexer in a layer that shares another's, stored RoPE frequencies, and the
image or audio tower beside a text model. Any other that neither side holds is an error. So is a tensor that a backend
gives in one microbatch and not in another.
"""
