"""DeepSpeed and FSDP."""

from launcher.failures.cause import Cause

CAUSES = (
    Cause(
        "deepspeed-disagrees",
        r"DeepSpeed config values that mismatch TrainingArguments"
        r"|When using `deepspeed_config_file`, the following accelerate config variables",
        "A setting is given both in the DeepSpeed file and in the Trainer's or accelerate's own.",
        'Write "auto" for it in the DeepSpeed file, and remove it from the accelerate file.',
    ),
    Cause(
        "batch-arithmetic",
        r"Check batch related parameters",
        "DeepSpeed's train_batch_size is not micro-batch x accumulation x processes.",
        'Write "auto" or leave it out, and check the number of processes.',
    ),
    Cause(
        "auto-unfilled",
        r"not found in kwargs\. Please specify .* without `auto`|invalid literal for int\(\) with base 10: 'auto'",
        'Nothing fills in an "auto" of the DeepSpeed file. Only the Trainer does so for every key.',
        "Write the number in the file.",
    ),
    Cause(
        "precision-conflict",
        r"(bfloat16|bf16) and fp16 modes cannot be simultaneously|At most one of fp16 and bf16",
        "fp16 and bf16 are both asked for.",
        'Choose one, and write "auto" for both in the DeepSpeed file.',
    ),
    Cause(
        "optimizer-twice",
        r"cannot specify an? (optimizer|scheduler) in the config file and in the code"
        r"|using ZeRO-Offload with a client provided optimizer",
        "The DeepSpeed file and the script disagree on who makes the optimizer.",
        "Define it in one place. With offloading, use DeepSpeedCPUAdam or set zero_force_ds_cpu_optimizer to false.",
    ),
    Cause(
        "zero3-with-device-map",
        r"Zero-3 is not compatible with",
        "ZeRO-3 places the weights itself, so the model cannot be loaded with a device_map.",
        "Remove device_map and low_cpu_mem_usage.",
    ),
    Cause(
        "zero3-order-changed",
        r"still have inflight params|Cannot partition a param in flight|tracing error at step",
        "ZeRO-3 gathers weights in the order of the last step, and the modules ran in another, as experts do.",
        "Set stage3_prefetch_bucket_size to 0, mark such blocks with set_z3_leaf_modules, or use stage 2.",
    ),
    Cause(
        "weights-still-sharded",
        r"with shape torch\.Size\(\[0\]\) from checkpoint",
        "The checkpoint holds empty tensors: it was saved under ZeRO-3 or FSDP without gathering the shards.",
        "Rebuild it with zero_to_fp32.py, or save again on all ranks with stage3_gather_16bit_weights_on_model_save.",
    ),
    Cause(
        "weights-still-sharded",
        r"shape in current model is torch\.Size\(\[0\]\)",
        "Whole weights are loaded into a model that ZeRO-3 has already cut into shards, whose parameters look empty.",
        "Load them with from_pretrained or inside deepspeed.zero.GatheredParameters, or use stage 2.",
    ),
    Cause(
        "weights-still-sharded",
        r"'weight' must be 2-D|size of tensor [ab] \(0\)|Non-root FSDP instance's `_is_root`",
        "A weight is empty or flat, as it is outside the forward pass of the model that ZeRO-3 or FSDP has wrapped.",
        "Call the wrapped model, and prepare every model. Around generate or a merge, gather the weights with "
        "summon_full_params or GatheredParameters.",
    ),
    Cause(
        "checkpoint-of-other-size",
        r"checkpoint being loaded used a DP world size of",
        "The ZeRO checkpoint's optimizer state is cut for another number of processes.",
        "Resume with the same number, convert it with ds_to_universal.py, or take its weights with zero_to_fp32.py.",
    ),
    Cause(
        "wrong-wrap-class",
        r"Could not find the transformer layer class",
        "FSDP does not find the layer to wrap: the class that is named is not this model's.",
        "Name the model's own decoder layer in fsdp_transformer_layer_cls_to_wrap.",
    ),
    Cause(
        "fsdp-mixed-parameters",
        r"Cannot flatten integer dtype|Must flatten tensors with uniform|FSDP expects uniform original parameter dtype",
        "FSDP cannot put integer weights, several dtypes, or frozen and trained weights into one unit.",
        "Set bnb_4bit_quant_storage to the model's dtype, cast adapters to it, and use use_orig_params.",
    ),
    Cause(
        "mixed-dtensor",
        r"got mixed torch\.Tensor and DTensor",
        "A sharded weight meets a plain tensor: it is used outside its module, or something was added after sharding.",
        "Call the wrapped model. Add adapters, resize and load before sharding.",
    ),
)
