"""A command's options, by their names with underscores."""

from collections.abc import Mapping

from launcher.doctor.finding import Setting, Settings
from launcher.doctor.placeholders import unknowns
from launcher.doctor.shell import Word

OF_SLURM = {
    "N": "nodes",
    "n": "ntasks",
    "G": "gpus",
    "o": "output",
    "e": "error",
    "C": "constraint",
    "K": "kill_on_bad_exit",
}
OF_LAUNCHERS = {"H": "hostfile", "i": "include", "e": "exclude"}
# Options that take no value, so that the next word is not theirs.
SWITCHES = {
    *("multi_gpu", "cpu", "tpu", "use_deepspeed", "use_fsdp", "use_megatron_lm", "use_parallelism_config"),
    *("same_network", "debug", "quiet", "q", "m", "module", "h", "help", "enable_cpu_affinity", "downcast_bf16"),
    *("dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation"),
    *("tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "fp8_use_autocast_during_eval"),
    *("no_python", "standalone", "run_path", "use_env", "virtual_local_rank"),
    *("no_ssh", "no_local_rank", "no_ssh_check", "force_multi", "bind_cores_to_rank", "save_pid", "elastic_training"),
    *("exclusive", "requeue", "label", "l", "u", "unbuffered", "overlap", "exact", "kill_on_bad_exit"),
}


def _run_of_options(words: list[Word], at: int, file: str, short: Mapping[str, str]) -> tuple[Settings, int]:
    """Also the place of the first word after them."""
    options: Settings = {}
    while at < len(words) and words[at].text.startswith("-"):
        word = words[at]
        name, equals, value = word.text.lstrip("-").partition("=")
        if not word.text.startswith("--") and name[:1] in short:
            name, equals, value = short[name[0]], name[1:] or equals, name[1:] or value
        name = name.replace("-", "_")
        if not equals and name not in SWITCHES and at + 1 < len(words) and not words[at + 1].text.startswith("--"):
            at += 1
            value = words[at].text
        options[name], at = Setting(file, word.line, value or "true"), at + 1
    return options, at


def leading_options(words: list[Word], file: str, short: Mapping[str, str]) -> tuple[Settings, list[Word]]:
    """Also the words from the first that is no option. `short` has the one-letter options' long names."""
    options, end = _run_of_options(words, 0, file, short)
    return options, words[end:]


def all_options(words: list[Word], file: str) -> Settings:
    """Of a script, whose options may take several values. `**` stands for a word that may expand to more options."""
    options: Settings = {}
    at = 0
    while at < len(words):
        found, at = _run_of_options(words, at, file, {})
        options |= found
        if at < len(words) and unknowns(words[at].text):
            options["**"] = Setting(file, words[at].line, None)
        at += 1
    return options
