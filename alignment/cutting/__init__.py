"""Cutting a Hugging Face checkpoint down to some of its layers and experts. See docs/cut.md.

The layers are found from the tensors' names, whatever their prefix. The cut is checked against the model that its
config describes. For a type that the reference model does not build, that asks the transformers of the Torch
environment, which takes about 15 seconds. If it cannot answer, a note says that the cut was not checked.

- MTP layers are numbered after the last layer, unless they are a module of their own. If the checkpoint holds fewer
  than its config says, the config is corrected.
- Every MoE layer and MTP keep the same experts, with their rows of the router's weight and bias. Stacked experts are
  sliced. `n_group`, `topk_group` and `num_experts_per_tok` shrink to what is left.
- Lists by layer, lists of layers, boundaries and the names in `quantization_config` follow the layers. A period becomes
  the one that describes the kept layers; if there is none, `decoder_sparse_step` becomes `mlp_only_layers`.
- Each layer owns or shares an indexer as it did. That is written as `indexer_types` for transformers, and as
  `index_topk_freq` and `index_skip_topk_offset` for Megatron.
- The tokenizer, chat template, generation config, `*.py` and licence are copied.

A cut is refused if:

- the first layer shares an indexer;
- the indexers are not some full layers followed by a full one at a fixed interval, which is all that Megatron builds
  (with F full and S shared, FFFS and FSFS work, and FSFSS does not), or the new rule changes a second MTP layer's;
- MTP is an MoE layer and no MoE layer is kept, because Megatron builds MTP like the last layer;
- the groups in use keep different numbers of experts, or fewer than two;
- a period cannot describe the kept layers, or transformers would build one of them differently;
- layers depend on each other, as with `num_kv_shared_layers`, or the tensors hold no single list of layers;
- experts are cut, and a tensor of the router has not one row for each expert;
- the checkpoint lacks a module that its config needs, or the disk has too little room.

Bytes are copied unchanged in blocks of 8 MiB, and no tensor is split between files. The cut is built in a hidden folder
beside the output and renamed when it is whole. Only a SIGKILL or a power cut leaves that folder behind.
"""
