"""`launch keys`"""

from argparse import ArgumentParser, Namespace

from launcher.cli.screen import show, table
from launcher.errors import Refusal
from launcher.spec.dump import default_text, key_reference
from launcher.spec.keys import all_keys


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("prefix", nargs="?", default="", help="show only keys that start with this")
    parser.add_argument("--markdown", action="store_true", help="print the whole reference as Markdown")


def run(options: Namespace) -> None:
    if options.markdown:
        print(key_reference(), end="")
        return
    drawn = table("key", "default", "meaning")
    for name, key in all_keys().items():
        if name.startswith(options.prefix):
            drawn.add_row(name, default_text(key), f"{key.description} Takes {key.expects}.")
    if not drawn.rows:
        raise Refusal(f"no key starts with {options.prefix!r}.")
    show(drawn)
