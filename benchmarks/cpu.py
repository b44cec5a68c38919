"""UniCon's training step and inference on a CPU, against baseline B. Both run eagerly."""

import statistics

from benchmarks.kernels.steps import Contender
from benchmarks.kernels.table import print_comparisons

NAMES = ["ctxunits", "B: bucketed, bucketed"]
# Examples in a small and a large batch. Each has 10 candidates.
EXAMPLES = {"tiny": [4, 32], "small": [2]}
ROUNDS = {"tiny": 7, "small": 2}


def main() -> None:
    for size, counts in EXAMPLES.items():
        for job in ("training", "inference"):
            contenders = {name: Contender(name, size, "cpu", job) for name in NAMES}
            results = {name: {} for name in NAMES}
            for examples in counts:
                # They alternate, so that a slow spell of the machine falls on both.
                rounds = [
                    {
                        name: c.measure(examples, 10, rounds=1)["ms"]
                        for name, c in contenders.items()
                    }
                    for _ in range(ROUNDS[size])
                ]
                for name in NAMES:
                    ms = statistics.median(times[name] for times in rounds)
                    results[name][f"{examples} examples"] = {"ms": ms}
            print_comparisons(f"{size}, {job}", results)


if __name__ == "__main__":
    main()
