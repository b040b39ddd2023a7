"""mpitrain trees: fit, apply and explain direction-keeping tree ensembles."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpitrain.cli import options
from mpitrain.comm import launch
from mpitrain.errors import InputError, needs_extra

if TYPE_CHECKING:
    from mpitrain.trees.score_file import Scorer
    from mpitrain.trees.spelling import Spelling

_REPEATED: dict[str, Any] = {"action": "append", "default": []}
_COLUMNS: dict[str, Any] = {**_REPEATED, "metavar": "COLUMN"}
_TABLE: dict[str, Any] = {"type": Path, "metavar": "TABLE", "help": "a CSV or Parquet file"}
_MODEL: dict[str, Any] = {"type": Path, "metavar": "MODEL", "help": "what `fit` wrote"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    fit = actions.add_parser("fit", help="fit a model to a table")
    fit.set_defaults(action=_fit)
    fit.add_argument("table", **_TABLE)
    fit.add_argument("--target", required=True, metavar="COLUMN", help="what to predict")
    fit.add_argument("--out", required=True, type=Path, metavar="MODEL", help="the file to write")
    fit.add_argument("--kind", choices=["boosting", "forest"], default="boosting")
    fit.add_argument(
        "--task", choices=["classification", "regression"], help="by default, told from the target"
    )
    fit.add_argument("--weight", metavar="COLUMN", help="the rows' weights")
    fit.add_argument("--categorical", **_COLUMNS, help="holds categories; may be repeated")
    fit.add_argument(
        "--direction",
        **_REPEATED,
        metavar="COLUMN=WAY",
        type=_direction,
        help="preset +1, -1, free, or categories as low,middle,high; may be repeated",
    )
    fit.add_argument(
        "--set",
        **_REPEATED,
        metavar="KEY=VALUE",
        type=_parameter,
        help="a parameter of the estimator, such as max_depth=4; may be repeated",
    )
    options.add_ranks(fit)

    predict = actions.add_parser("predict", help="write a model's prediction for each row")
    predict.set_defaults(action=_predict)
    predict.add_argument("model", **_MODEL)
    predict.add_argument("table", **_TABLE)
    predict.add_argument("--keep", **_COLUMNS, help="copy to the output; may be repeated")

    explain = actions.add_parser("explain", help="rank the variables, with their directions")
    explain.set_defaults(action=_explain, keep=[])
    explain.add_argument("model", **_MODEL)
    explain.add_argument("table", nargs="?", **_TABLE)
    explain.add_argument("--row", type=options.positive, help="explain this row of TABLE, from 1")
    explain.add_argument("--plot", type=Path, metavar="FILE", help="draw it as PNG, SVG or PDF")

    for each in (predict, explain):
        each.add_argument("--out", type=Path, metavar="FILE", help="write CSV or Parquet")
    for each in (fit, predict, explain):
        each.add_argument("--drop", **_COLUMNS, help="is not an input; may be repeated")
        each.add_argument(
            "--missing",
            action="append",
            metavar="TEXT",
            help="marks a missing value, in place of ?, NA, N/A, NaN and null; may be repeated",
        )
        each.add_argument("--decimal-comma", action="store_true", help="1,5 is one and a half")


def run(arguments: argparse.Namespace) -> None:
    meant = launch.intended()
    if arguments.action is _fit or meant is None or meant.rank == 0:
        with needs_extra("trees"):
            arguments.action(arguments)


def _fit(arguments: argparse.Namespace) -> None:
    from mpitrain.trees import fit_file, peers, reports, storage

    ranks = peers.launched()
    with ranks.together():
        _require_writable(arguments.out, arguments.table)
    parameters = {"random_state": 0} | dict(arguments.set)
    parameters["categorical_features"] = arguments.categorical or None
    parameters["directions"] = dict(arguments.direction) or None
    request = fit_file.FitRequest(
        table=arguments.table,
        spelling=_spelling(arguments),
        target=arguments.target,
        weight=arguments.weight,
        drop=arguments.drop,
        kind=arguments.kind,
        task=arguments.task,
        parameters=parameters,
    )
    stored = fit_file.fit(request, ranks)
    with ranks.together():
        if ranks.rank == 0:
            storage.write(arguments.out, stored)
            print(reports.as_text(stored.ensemble, reports.of_model(stored.ensemble)))
            print(f"\nWrote a {stored.kind} to {arguments.out}")


def _predict(arguments: argparse.Namespace) -> None:
    from mpitrain.trees import table_files

    _require_writable(arguments.out, arguments.table, arguments.model)
    scorer = _scorer(arguments)
    predictions = scorer.predictions(arguments.keep)
    _note_unseen(scorer)
    if arguments.out:
        table_files.write(arguments.out, predictions)
    else:
        sys.stdout.write(table_files.as_csv(predictions))


def _explain(arguments: argparse.Namespace) -> None:
    from mpitrain.trees import load, reports, table_files

    if (arguments.table is None) != (arguments.row is None):
        raise InputError("to explain one prediction, give both TABLE and --row")
    for out in (arguments.out, arguments.plot):
        _require_writable(out, arguments.table, arguments.model)
    if arguments.table:
        scorer = _scorer(arguments)
        model, row = scorer.model, scorer.row(arguments.row)
        _note_unseen(scorer)
        report = model.explain(row)
        report.insert(0, "value", row.astype(object).iloc[0].map(reports.cell_as_text))
        answers = scorer.answers(row).iloc[0].map(reports.cell_as_text)
        title = f"Row {arguments.row}: " + ", ".join(map(" ".join, answers.head(4).items()))
    else:
        model = load(arguments.model)
        report = model.explain()
        title = f"{type(model).__name__}, {model.n_estimators_} rounds"
    if arguments.plot:
        from mpitrain.trees import plot

        subject = f"Directions refer to {model.ensemble_.target.meaning()}"
        plot.save(report, f"{title}\n{subject}", arguments.plot)
    if arguments.out:
        table_files.write(arguments.out, report.reset_index())
    print(title, reports.as_text(model.ensemble_, report), sep="\n")


def _scorer(arguments: argparse.Namespace) -> "Scorer":
    from mpitrain.trees import score_file, storage

    stored, others = storage.read(arguments.model), arguments.keep + arguments.drop
    spelling = _spelling(arguments, stored.missing_marks)
    return score_file.Scorer(stored, arguments.table, spelling, others)


def _spelling(arguments: argparse.Namespace, fitted_marks: Sequence[str] = ()) -> "Spelling":
    from mpitrain.trees.spelling import MISSING_MARKS, Spelling

    return Spelling(arguments.missing or fitted_marks or MISSING_MARKS, arguments.decimal_comma)


def _note_unseen(scorer: "Scorer") -> None:
    for name, count in (+scorer.unseen).items():
        note = f"unknown categories in column {name!r} count as missing ({count:,} of its cells)"
        print(f"mpitrain: {note}", file=sys.stderr)


def _require_writable(out: Path | None, *inputs: Path | None) -> None:
    """Find out before the work, not after it."""
    if out is None:
        return
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"cannot write {out}: it must name a file in a folder that exists")
    if any(path and path.resolve() == out.resolve() for path in inputs):
        raise InputError(f"{out} is an input, and would be overwritten")


def _direction(text: str) -> tuple[str, Any]:
    name, _, way = (part.strip() for part in text.partition("="))
    ways: dict[str, Any] = {"+1": 1, "1": 1, "+": 1, "-1": -1, "-": -1, "free": "free", "0": "free"}
    if way.lower() in ways:
        return name, ways[way.lower()]
    if "," not in way:
        raise argparse.ArgumentTypeError(f"needs COLUMN=+1, -1, free or low,high, not {text!r}")
    return name, [label.strip() for label in way.split(",")]


def _parameter(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"needs KEY=VALUE, not {text!r}")
    if key in ("directions", "categorical_features"):
        raise argparse.ArgumentTypeError(f"for {key}, use --direction or --categorical")
    if key == "class_order":
        return key, [label.strip() for label in value.split(",")]
    try:
        return key, json.loads(value.lower().replace("none", "null"))
    except ValueError:
        return key, value
