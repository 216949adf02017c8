"""`launch sample`"""

from argparse import ArgumentParser, Namespace

from launcher.api.run import BASE_KEYS, RESULT, Run
from launcher.cli.display import Screen
from launcher.cli.screen import say


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="the run folder")
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument(
        "--image", action="append", default=[], dest="images", metavar="FILE", help="show it this first"
    )
    parser.add_argument("--audio", action="append", default=[], metavar="FILE", help="play it this first")
    parser.add_argument("--compare", action="store_true", help="show the base model's answer too")
    parser.add_argument("--checkpoint", default=RESULT, metavar="WHICH", help="last, best, or a step (the result's)")
    parser.add_argument("--max-tokens", type=int, default=128, metavar="N", help="longest answer (128)")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token (0)")


def run(options: Namespace) -> None:
    overrides = [word for word in options.prompts if "=" in word and word.partition("=")[0] in BASE_KEYS]
    prompts = [word for word in options.prompts if word not in overrides]
    trained = Run(options.run, display=Screen())
    settings = {name: getattr(options, name) for name in ("checkpoint", "max_tokens", "temperature", "images", "audio")}
    versions = {"before": False, "after": True} if options.compare else {"": True}
    said = {
        name: trained.generate(prompts, tuned=tuned, overrides=overrides, **settings)
        for name, tuned in versions.items()
    }
    for index, prompt in enumerate(prompts):
        if options.compare or len(prompts) > 1:
            say(("\n" if index else "") + prompt, "bold")
        for name, texts in said.items():
            say(f"  {name + ':':<8}" + texts[index].strip().replace("\n", "\n" + " " * 10) if name else texts[index])
