"""The `mmlab` command. Exit status: 0 nothing wrong, 1 a fault was found, 2 could not run."""

import json
import os
import sys
from collections.abc import Sequence

from mmlab.cli.parser import build_parser
from mmlab.core.errors import MmlabError
from mmlab.show.to_text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        args = build_parser().parse_args(argv)
        answer = args.run(args)
        output = json.dumps(answer.data) if args.json else answer.text()
        print(output, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (MmlabError, OSError) as error:
        print(f"mmlab: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("mmlab: interrupted.", file=sys.stderr)
        return 2
    return int(answer.fault)
