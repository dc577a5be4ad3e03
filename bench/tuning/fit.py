"""Fits the Hopper GEMM's cost model to the sweep's measurements, and reports its regret on each card.

    python bench/tuning/fit.py build/test/lib/libbench_price.so [--write]

It needs NumPy and SciPy. The model itself is the library's, through the shared object. One set of constants
serves all cards, since they share their kernels.
"""

import argparse
import ctypes
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

HERE = Path(__file__).parent
HEADER = HERE / "../../src/ops/gemm/hopper/tuning.h"
CONSTANT = re.compile(r"X\((\w+), ([\d.e+-]+)\)")
SHAPE_COLUMNS = 5
# A choice needs only the ranking within a case. Absolute times and the present constants count a little,
# which keeps the constants near what they stand for.
LEVEL_WEIGHT, PRIOR_WEIGHT = 0.2, 0.1

Vector = NDArray[np.float64]


class Measurements:
    """All cards' trials. A case is one shape on one card."""

    def __init__(self, library: Path) -> None:
        self.price = ctypes.CDLL(str(library.resolve())).tuning_price
        rows = [
            (path.stem, line)
            for path in sorted(HERE.glob("*.csv"))
            for line in path.read_text().splitlines()[1:]
        ]
        self.lines = (ctypes.c_char_p * len(rows))(*(line.encode() for _, line in rows))
        self.times = np.log([float(line.split(",")[-2]) for _, line in rows])
        names = [" ".join([card, *line.split(",")[:SHAPE_COLUMNS]]) for card, line in rows]
        self.cases, self.case_of = np.unique(names, return_inverse=True)
        self.members = [np.flatnonzero(self.case_of == case) for case in range(len(self.cases))]
        self.best = np.array([self.times[trials].min() for trials in self.members])

    def model(self, constants: Vector) -> Vector:
        """The logarithms of the model's times."""
        times = np.empty(len(self.times))
        if self.price(constants.ctypes, self.lines, len(times), times.ctypes):
            raise RuntimeError("the library does not know sm_90a")
        return np.log(times)

    def residuals(self, constants: Vector) -> Vector:
        """Trials count for less the further they are from the best, unless the model takes them for good."""
        model = self.model(constants)
        errors = model - self.times
        favourite = np.array([model[trials].min() for trials in self.members])
        behind = np.minimum(self.times - self.best[self.case_of], model - favourite[self.case_of])
        weights = 1 / (1 + behind / 0.05)
        levels = np.bincount(self.case_of, weights * errors) / np.bincount(self.case_of, weights)
        return np.concatenate([np.sqrt(weights) * (errors - levels[self.case_of]), LEVEL_WEIGHT * levels])

    def report(self, title: str, constants: Vector) -> None:
        """Regret is the time of the model's favourite over that of the best trial."""
        model = self.model(constants)
        regrets = (
            np.array([self.times[trials[model[trials].argmin()]] for trials in self.members]) - self.best
        )
        for card in sorted({case.split()[0] for case in self.cases}):
            own = np.where(np.char.startswith(self.cases, card), regrets, np.nan)
            mean, worst = np.exp(np.nanmean(own)), np.exp(np.nanmax(own))
            worst_case = self.cases[np.nanargmax(own)]
            print(f"{title}: regret {mean:.4f} on {card}; worst {worst:.3f}, for {worst_case}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("--write", action="store_true", help=f"put the constants into {HEADER.name}")
    options = parser.parse_args()
    measurements = Measurements(options.library)
    header = HEADER.read_text()
    present = {name: float(value) for name, value in CONSTANT.findall(header)}
    start = np.array(list(present.values()))

    def residuals(log_factors: Vector) -> Vector:
        return np.concatenate(
            [measurements.residuals(start * np.exp(log_factors)), PRIOR_WEIGHT * log_factors]
        )

    solution = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.05)
    fitted = {name: f"{value:.3g}" for name, value in zip(present, start * np.exp(solution.x), strict=True)}
    for name, value in fitted.items():
        print(f"{name:20}{present[name]:10.3g}{value:>10}")
    measurements.report("present", start)
    measurements.report("fitted", np.array([float(value) for value in fitted.values()]))
    if options.write:
        HEADER.write_text(CONSTANT.sub(lambda match: f"X({match[1]}, {fitted[match[1]]})", header))


if __name__ == "__main__":
    main()
