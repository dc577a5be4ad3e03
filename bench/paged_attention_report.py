"""Summarises the CSV of bench/paged_attention.py, of one GPU or several."""

import collections
import itertools
import statistics

import report

COLUMNS = "gpu", "set", "layer", "batch", "page_size"


def ratio(case: report.Case, column: str, over: str, under: str) -> float:
    return float(case[over][column]) / float(case[under][column])


def summary(cases: dict[tuple[str, ...], report.Case]) -> str:
    """Each card has its own speeds. The errors are those of all cards."""
    groups: dict[tuple[str, str], dict[str, list[report.Case]]] = collections.defaultdict(dict)
    for (gpu, set_name, *_), case in cases.items():
        for peer in case:
            if peer != "kmint":
                groups[set_name, peer].setdefault(report.card_of(gpu), []).append(case)
    cards = sorted({card for by_card in groups.values() for card in by_card})
    rows = []
    for (set_name, peer), by_card in groups.items():
        speeds = [
            report.mean_and_worst(
                [ratio(case, "microseconds", peer, "kmint") for case in by_card.get(card, [])]
            )
            for card in cards
        ]
        pooled = itertools.chain(*by_card.values())
        errors = [ratio(case, "error", "kmint", peer) for case in pooled if peer.startswith("FA3")]
        error = f"{statistics.geometric_mean(errors):.2f} ({max(errors):.2f})" if errors else ""
        rows.append([f"`{set_name}`", str(max(map(len, by_card.values()))), peer, *speeds, error])
    return report.table(["Set", "Cases", "Peer", *(f"Speed, {card}" for card in cards), "Error"], rows)


def details(cases: dict[tuple[str, ...], report.Case]) -> str:
    rows = []
    for names, case in cases.items():
        speeds = (f"{ratio(case, 'microseconds', peer, 'kmint'):.2f}" for peer in case if peer != "kmint")
        rows.append([*names, ", ".join(row["microseconds"] for row in case.values()), ", ".join(speeds)])
    return report.table(
        ["GPU", "Set", "Layer", "Batch", "Page size", "Microseconds, kmint's first", "Speed"], rows
    )


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--cases", action="store_true", help="also prints every case")
    arguments = parser.parse_args()
    cases = report.read_cases(arguments.csv, COLUMNS)
    report.publish({"paged": summary(cases)}, arguments.page)
    if arguments.cases:
        print(f"\n{details(cases)}")


if __name__ == "__main__":
    main()
