"""Batches, kernels and gradients."""

from launcher.failures.cause import Cause, Role

CAUSES = (
    Cause(
        "ragged-batch",
        r"Unable to create tensor|stack expects each tensor to be equal size|expected sequence of length \d+ at dim",
        "Tensors or lists of different lengths are joined into one, as a batch's examples are if nothing pads them.",
        "In a collator, pad the labels too, as DataCollatorForSeq2Seq does, and remove the text columns.",
    ),
    Cause(
        "no-labels",
        r"The model did not return a loss from the inputs",
        "The model returned no loss: the batch has no labels, or the model has no head.",
        "Add a `labels` column, and load the model with the task's class, such as AutoModelForCausalLM.",
    ),
    Cause(
        "labels-of-other-shape",
        r"Expected input batch_size \(\d+\) to match target batch_size|Target size .* must be the same as input size",
        "The labels do not have the shape of the logits.",
        "For a causal model, make them as long as input_ids. For a classifier, check num_labels and problem_type.",
    ),
    Cause(
        "token-past-embedding",
        r"srcIndex < srcSelectDimSize|IndexError: index out of range in self",
        "An index lies outside an embedding table: a token id, or a position.",
        "Call resize_token_embeddings after adding tokens, use the model's own tokenizer, and cut long examples.",
    ),
    Cause(
        "label-out-of-range",
        r"t >= 0 && t < n_classes|Target -?\d+ is out of bounds",
        "A label is not below the number of classes or the vocabulary's size.",
        "Number labels from 0, mask with -100, and set num_labels or resize the embeddings.",
    ),
    Cause(
        "device-mismatch",
        r"Expected all tensors to be on the same device",
        "Tensors on two devices meet: one was never moved, or one process spreads the model over several cards.",
        "Move it where the traceback ends. With several processes, load the model with device_map={'': local_rank}.",
    ),
    Cause(
        "dtype-mismatch",
        r"expected scalar type \w+ but found|mat1 and mat2 (must|to) have the same dtype",
        "Tensors of two dtypes meet outside autocast.",
        "Load the model in the dtype that you train in, and run the forward pass under autocast.",
    ),
    Cause(
        "no-gradient",
        r"does not require grad and does not have a grad_fn|optimizer got an empty parameter list",
        "Nothing trainable reaches the loss: all is frozen, or reentrant checkpointing starts from frozen embeddings.",
        "Call enable_input_require_grads() or pass use_reentrant=False, and load adapters with is_trainable=True.",
    ),
    Cause(
        "ready-only-once",
        r"Expected to mark a variable ready only once|Gradient computed twice for this partition",
        "DDP or ZeRO got a parameter's gradient twice in a step, as with reentrant gradient checkpointing.",
        "Checkpoint with use_reentrant=False, or set find_unused_parameters=False.",
    ),
    Cause(
        "unused-parameters",
        r"Expected to have finished reduction in the prior iteration",
        "Some trainable parameters got no gradient, so DDP waited for them.",
        "Freeze them, or set find_unused_parameters=True.",
    ),
    Cause(
        "in-place-change",
        r"has been modified by an inplace operation",
        "A tensor that the backward pass needs was changed in place.",
        "Find it with torch.autograd.set_detect_anomaly(True).",
    ),
    Cause(
        "backward-twice",
        r"Trying to backward through the graph a second time",
        "A tensor still leads into a graph that was freed: it is kept from an earlier step, or shared by two losses.",
        "Detach what is kept between steps, sum the losses before one backward, and pass use_reentrant=False.",
    ),
    Cause(
        "fp16-weights",
        r"Attempting to unscale FP16 gradients",
        "The trainable weights are in 16 bits, and a loss scaler needs them in fp32.",
        "Load trainable weights in fp32 and let autocast do the rest, or use bf16 without a scaler.",
    ),
    Cause(
        "fp16-overflow",
        r"loss scale already at minimum",
        "Values overflow fp16 whatever the loss scale.",
        "Use bf16, or fp32 on cards without it; or lower the learning rate if it began in mid-run.",
        fix_here="Resume with precision=bf16, or precision=fp32 on cards without it.",
    ),
    Cause(
        "cuda-before-fork",
        r"Cannot re-initialize CUDA in forked subprocess",
        "CUDA was used before the workers were forked.",
        "Touch no GPU before they start, or use the spawn start method.",
    ),
    Cause(
        "device-side-assert",
        r"device-side assert triggered",
        "A check in a kernel failed, such as that of an index. The traceback shows a later line than the one at fault.",
        "CUDA_LAUNCH_BLOCKING=1, or a run on the CPU, gives the true line. Check the range of token ids and labels.",
        role=Role.SYMPTOM,
    ),
    Cause(
        "illegal-memory-access",
        r"an illegal (memory access|instruction) was encountered|unspecified launch failure",
        "A kernel crashed. The log does not say which.",
        "Run with CUDA_LAUNCH_BLOCKING=1. If it stays with one card, look for an Xid in dmesg.",
        role=Role.SYMPTOM,
    ),
)
