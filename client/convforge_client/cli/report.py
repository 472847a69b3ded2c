"""How a model's report looks in a terminal."""

from rich.cells import cell_len

from convforge_client.cli.terminal import console, plain, print_table, printable, say
from convforge_client.records import Json

CLASSES_SHOWN = 30
MATRIX_CLASSES = 20
ROWS_SHOWN = 10


def print_report(report: Json) -> None:
    _print_scores(report)
    _print_classes(report["per_class"])
    if not _print_matrix(report) and report["mix_ups"]:
        _heading("The commonest mix-ups")
        rows = [[each["count"], each["label"], each["predicted"]] for each in report["mix_ups"]]
        print_table([">images", "class", "taken for"], rows[:ROWS_SHOWN])
    if report["mistakes"]:
        _heading("The worst mistakes")
        rows = [
            [each["label"], f"{each['label_probability']:.1%}", each["predicted"], each["file"]]
            for each in report["mistakes"][:ROWS_SHOWN]
        ]
        print_table(["class", ">its probability", "taken for", "file"], rows)
    if report["test"]:
        say("")
        _print_scores(report["test"])


def _print_scores(report: Json) -> None:
    guess = report["baseline"]
    rows = [
        [name.replace("_", " "), _share(report, name), f"{guess[name]:.1%}"]
        for name in ("accuracy", "balanced_accuracy")
    ]
    scope = f"{report['size']:,} {report['split']} images"
    print_table([scope, "model (95% interval)", f">always {guess['label']!r}"], rows)
    for warning in report["warnings"]:
        say(warning, "yellow")


def _print_classes(classes: list[Json]) -> None:
    if len(classes) > CLASSES_SHOWN:
        _heading(f"The {CLASSES_SHOWN} classes of lowest recall; --json has all {len(classes):,}")
        classes = sorted(classes, key=lambda each: (each["recall"] is None, each["recall"]))
    else:
        say("")
    rows = [
        [
            each["label"],
            f"{each['correct']:,} of {each['examples']:,}",
            _share(each, "recall"),
            f"{each['correct']:,} of {each['predicted']:,}",
            _share(each, "precision"),
        ]
        for each in classes[:CLASSES_SHOWN]
    ]
    print_table(["class", ">found", "recall", ">right", "precision"], rows)


def _print_matrix(report: Json) -> bool:
    """Returns whether it fits. Columns are headed by name if that fits, or else by number."""
    names = [printable(name) for name in report["classes"]]
    if len(names) > MATRIX_CLASSES:
        return False
    counts = [[f"{count:,}" for count in row] for row in report["confusion"]]
    numbers = [f"#{number}" for number in range(1, len(names) + 1)]
    numbered = [f"{number} {name}" for number, name in zip(numbers, names, strict=True)]
    for heads, labels in ((names, names), (numbers, numbered)):
        columns = [labels, *zip(heads, *counts, strict=True)]
        if sum(max(map(cell_len, column)) + 2 for column in columns) <= console.width:
            _heading("Each class's images, by the class they were taken for")
            rows = [
                [label, *(plain(count, _style(count, at == row)) for at, count in enumerate(cells))]
                for row, (label, cells) in enumerate(zip(labels, counts, strict=True))
            ]
            print_table(["", *(f">{head}" for head in heads)], rows)
            return True
    return False


def _style(count: str, right: bool) -> str:
    return "dim" if count == "0" else "green" if right else "red"


def _share(figures: Json, name: str) -> str:
    if figures[name] is None:
        return "-"
    low, high = figures[f"{name}_interval"]
    return f"{figures[name]:>6.1%} ({low * 100:.1f}-{high * 100:.1f})"


def _heading(text: str) -> None:
    say("")
    say(text, "bold")
