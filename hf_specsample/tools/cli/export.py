"""`hf-specsample export`: a `custom_generate` repository or a Space, in a folder and optionally on the Hub."""

import argparse
from pathlib import Path

from huggingface_hub.utils import validate_repo_id

from ..hub import contents, publish
from ..text.escaping import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="where to write; it is created if need be")
    parser.add_argument("--space", action="store_true", help="write the Gradio demo as a Space instead")
    parser.add_argument("--push", metavar="REPO", help="also upload the exported files, as in user/name")
    parser.add_argument("--overwrite", action="store_true", help="replace files of the same names, in DIR and REPO")


def run(args: argparse.Namespace) -> None:
    if not args.folder:
        raise ValueError("DIR is empty; for the current folder, give a dot")
    if args.push is not None:
        validate_repo_id(args.push)
        if "/" not in args.push:
            raise ValueError(f"--push needs the owner too, as in user/{args.push}")
    folder = Path(args.folder)
    files = contents.space_files() if args.space else contents.repository_files(args.push or folder.resolve().name)
    publish.write(files, folder, force=args.overwrite)
    print(f"Wrote {'a Space' if args.space else 'a custom_generate repository'} to {one_line(str(folder))}")
    if args.push is not None:
        print(f"Pushed to {publish.push(files, args.push, space=args.space, force=args.overwrite)}")
