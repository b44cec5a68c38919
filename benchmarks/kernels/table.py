"""Prints our timings beside those of the fastest rival."""


def print_comparisons(title: str, results: dict[str, dict[str, dict[str, float]]]) -> None:
    """`results` is by contender and then by case."""
    rivals = [name for name in results if name != "ctxunits"]
    print(title)
    for case, ours in results["ctxunits"].items():
        best = min(rivals, key=lambda name: results[name][case]["ms"])
        theirs = results[best][case]
        memory = (
            f", {ours['peak_gb']:.1f} GB against {theirs['peak_gb']:.1f}"
            if "peak_gb" in ours
            else ""
        )
        times = f"{ours['ms']:.2f} ms against {theirs['ms']:.2f}{memory} ({best})"
        print(f"  {case:<32}{theirs['ms'] / ours['ms']:5.2f}×  {times}")
