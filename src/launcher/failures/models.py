"""transformers, peft and bitsandbytes: finding a model, loading it, quantising it and giving it adapters."""

from launcher.failures.cause import Cause

CAUSES = (
    Cause(
        "gated-model",
        r"GatedRepoError|trying to access a gated repo",
        "The model or data set is gated, and this machine has no token with access to it.",
        "Accept its licence on its hub page, and run `hf auth login` or export HF_TOKEN in the job.",
    ),
    Cause(
        "no-such-repository",
        r"RepositoryNotFoundError|local folder and is not a valid model identifier|Repo id must be in the form",
        "The name is neither a folder that exists here nor a hub repository that this token can see.",
        "Check its spelling, that the folder is mounted on this node, and that you are logged in if it is private.",
    ),
    Cause(
        "hub-unreachable",
        r"couldn't connect to 'https?://|LocalEntryNotFoundError|OfflineModeIsEnabled",
        "This node cannot reach the hub or is in offline mode, and the files are not in its cache.",
        "Download them on a login node into a shared HF_HOME, and set HF_HUB_OFFLINE=1 in the job.",
        fix_here="Run `launch prepare` where there is a network, with the same HF_HOME.",
        in_warning=True,
    ),
    Cause(
        "model-files-missing",
        r"Unrecognized model in \S+|does not appear to have a file named|no file named \w*model\.(bin|safetensors)",
        "The folder lacks the model's files, as one that holds only an adapter, shards or a partial download does.",
        "Point at the whole model, in Hugging Face's format. Load an adapter with peft, and merge shards first.",
    ),
    Cause(
        "damaged-weights",
        r"Error while deserializing header|PytorchStreamReader failed|invalid load key,",
        "A weights file is cut off, or is only a Git LFS pointer.",
        "Download it again with `hf download`, or save it again; after a git clone, run `git lfs pull`.",
    ),
    Cause(
        "unsafe-pickle",
        r"Weights only load failed",
        "torch.load refuses this file, because it holds more than plain weights.",
        "Convert it to safetensors. Where your own code loads a checkpoint that you trust, pass weights_only=False.",
    ),
    Cause(
        "unknown-architecture",
        r"but Transformers does not recognize this architecture",
        "The installed transformers does not know the model's type.",
        "Upgrade it. A project's own architecture loads only through that project's code.",
    ),
    Cause(
        "wrong-model-class",
        r"Unrecognized configuration class .* for this kind of",
        "This Auto class has no model for that architecture.",
        "Load it with the class on its model card.",
    ),
    Cause(
        "weights-of-another-shape",
        r"size mismatch for \S*lora_[AB]",
        "The adapter was trained with another rank r than the one configured, or on another base model.",
        "Load it with its own adapter_config.json, onto the base that it names.",
    ),
    Cause(
        "weights-of-another-shape",
        r"size mismatch for \S*(embed_tokens|lm_head)",
        "The checkpoint's embeddings are not the size of the model's: tokens were added, or the base is another.",
        "Call resize_token_embeddings with the length of the tokenizer that was saved, and then load the checkpoint.",
    ),
    Cause(
        "weights-of-another-shape",
        r"size mismatch for \S+",
        "The checkpoint's weights have other shapes than the model.",
        "Load it with the config and the base that it was saved with.",
    ),
    Cause(
        "checkpoint-of-other-model",
        r"(Missing|Unexpected) key\(s\) in state_dict",
        "The checkpoint's names are not the model's: it is of another model, or of a wrapper that adds a prefix.",
        "Build the model as it was when saved, and save the unwrapped one.",
    ),
    Cause(
        "optimizer-of-other-model",
        r"parameter group that doesn't match the size of optimizer's group",
        "The saved optimizer state is for other trainable weights.",
        "Resume with the settings that wrote it, loading adapters with is_trainable=True; or load only the weights.",
    ),
    Cause(
        "no-checkpoint",
        r"Can't find a valid checkpoint|No valid checkpoint found in",
        "There is no whole checkpoint at that path to resume from.",
        "Name a checkpoint-N folder with the full state, or start without resume_from_checkpoint.",
    ),
    Cause(
        "meta-tensor",
        r"Cannot copy out of meta tensor",
        "Some weights were never loaded: they were left off the GPUs, or were made empty to be filled later.",
        "Load the model onto one card for each rank, without device_map='auto', or shard it with FSDP or ZeRO-3.",
    ),
    Cause(
        "model-does-not-fit",
        r"Some modules are dispatched on the CPU or the disk",
        "The model does not fit in the GPUs' free memory, even as it is loaded.",
        "Free the cards, use 4 bits or more cards, or choose a smaller model.",
    ),
    Cause(
        "quantized-without-adapters",
        r"cannot perform fine-tuning on purely quantized models",
        "Quantised weights are frozen, and the model has no adapter.",
        "Add LoRA with peft's get_peft_model.",
    ),
    Cause(
        "no-lora-targets",
        r"Target modules .* not found in the base model|Please specify `target_modules`",
        "LoRA has no target modules that are layers of this model.",
        "Take their names from print(model), or use 'all-linear'. Load a trained adapter onto its own base.",
    ),
    Cause(
        "not-an-adapter",
        r"Can't find 'adapter_config\.json'",
        "The folder that is given as an adapter holds none.",
        "Name the folder with adapter_config.json, often a checkpoint-N. Load a whole model as the model.",
    ),
    Cause(
        "no-pad-token",
        r"tokenizer does not have a padding token|Cannot handle batch sizes > 1 if no padding token",
        "No padding token is set.",
        "Set tokenizer.pad_token, and for a classifier model.config.pad_token_id too.",
    ),
    Cause(
        "no-chat-template",
        r"tokenizer\.chat_template is not set",
        "The tokenizer has no chat template.",
        "Set one, or start from the instruction-tuned model.",
    ),
)
