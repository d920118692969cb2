"""`beam-vllm evaluate`."""

import dataclasses
import json

from beam_vllm._cli.console import printable, say
from beam_vllm._core import ConfigError, Readers, create_plain, extension, find_files
from beam_vllm._evaluate.evaluate import evaluate
from beam_vllm._io import CORRECTIONS_SUFFIX, Destination
from beam_vllm._jobs.parser import Parser


def build_parser() -> Parser:
    parser = Parser(
        prog="beam-vllm evaluate",
        usage="beam-vllm evaluate FILE [FILE ...] [--gold COLUMN] [...]",
        description="Scores answered files, and compares each with the first. It starts no engine.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="an output; its failed rows are read with it")
    for flag, text in (
        ("--gold", "the right answers; without it, the first file's answers are the reference"),
        (
            "--answer",
            "the model's answers, by default the job's; repeat both flags for several fields",
        ),
    ):
        add(flag, action="append", metavar="COLUMN", help=text)
    add(
        "--gold_table",
        "--gold-table",
        metavar="FILE",
        help="a table of its own that has the gold, such as a copy of the output with marked rows",
    )
    add(
        "--match",
        default="exact",
        metavar="HOW",
        help="with loose, punctuation and spacing are ignored",
    )
    add(
        "--target",
        type=float,
        default=0.95,
        metavar="X",
        help="how often the rows above a confidence threshold must be right (0.95)",
    )
    add("--report", metavar="FILE.html", help="also write a report with charts")
    add("--json", action="store_true", help="print every figure as JSON")
    return parser


def main(words: list[str]) -> int:
    args = build_parser().parse_intermixed_args(words)
    if args.report is not None and extension(args.report) not in ("html", "htm"):
        raise ConfigError(f"The report {args.report} is a web page, so end its name with .html.")

    # A shell's *.jsonl names the failed files and the corrections too.
    failed = {Destination.of(path, "jsonl").failed_path for path in args.files}
    files = [
        path for path in args.files if not (path in failed or path.endswith(CORRECTIONS_SUFFIX))
    ]
    names = ("gold", "answer", "target", "gold_table", "match")
    result = evaluate(*files, **{name: getattr(args, name) for name in names})
    print(json.dumps(dataclasses.asdict(result)) if args.json else printable(str(result)))
    if args.report:
        try:
            with create_plain(args.report) as file:
                # It quotes the tables' rows.
                tables = find_files([*files, *filter(None, [args.gold_table])])
                Readers.of(tables).restrict(args.report)
                file.write(result.to_html().encode(errors="backslashreplace"))
        except OSError as error:
            raise ConfigError(f"Cannot write the report {args.report}: {error}.") from error
        say(f"Report: {args.report}")
    return 0
