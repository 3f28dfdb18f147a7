"""simdrt completion: print the script that makes Tab complete commands in a shell."""

import argparse
import glob
import os
from typing import Any

from simdrt.checkpoints.sources import DEFAULT_MODEL
from simdrt.cli import flags

SHELLS = "bash", "zsh", "fish", "powershell"
PATH_WORDS = "MODEL", "FILE", "PATH", "DIR", "IN.", "OUT."  # in the metavars that may be paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=SHELLS, metavar="SHELL", help=", ".join(SHELLS))


def run(args: argparse.Namespace) -> None:
    import argcomplete

    print(argcomplete.shellcode(["simdrt"], use_defaults=False, shell=args.shell))


def complete(parser: argparse.ArgumentParser) -> None:
    """Tells the shell what may come at its cursor, and ends the process."""
    import argcomplete

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or parsing `--grammar -` would wait for keys
    values: Any = _values
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=values)


def _values(
    prefix: str, action: argparse.Action, parsed_args: argparse.Namespace, **_: object
) -> list[str]:
    """For an argument that has no `choices`."""
    metavar = str(action.metavar)
    if metavar == "PEER[=PATH]" and "=" in prefix:
        peer, _equals, path = prefix.partition("=")
        return [f"{peer}={each}" for each in _paths(path)]
    if action.dest == "vs":
        from simdrt.lab.peers import ENCODER_PEERS, PEERS

        return [*PEERS, *ENCODER_PEERS]
    if action.dest in flags.REGISTERED:
        flags.load_plugins(parsed_args)
        earlier, comma, _last = prefix.rpartition(",")
        return [earlier + comma + name for name in flags.REGISTERED[action.dest]()]
    names: list[str] = []
    if action.dest == "chat_template":
        from simdrt.tokenizer.chat_template import NAMED

        names = [*NAMED]
    elif metavar == "MODEL":
        from simdrt.hub import cache, catalogue
        from simdrt.model.inventory import downloaded

        here = (model.name for model in downloaded(prefix))
        if "yes" in parsed_args:  # for rm: also what cannot run, and nothing that is not here
            names = [*here, *cache.hub_paths()]
        else:
            names = [DEFAULT_MODEL, *catalogue.models(), *here]
    return names + (_paths(prefix) if any(word in metavar for word in PATH_WORDS) else [])


def _paths(prefix: str) -> list[str]:
    """argcomplete's own would run bash, which Windows lacks."""
    folder, start = os.path.split(prefix)
    root = os.path.expanduser(folder) or os.curdir
    return [
        prefix.removesuffix(start) + name + os.sep * os.path.isdir(os.path.join(root, name))
        for name in sorted(glob.glob(f"{glob.escape(start)}*", root_dir=root))
    ]
