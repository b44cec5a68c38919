"""Seeded logs of a simulated shop, whose true click probabilities are known."""

from ctxunits.pipelines.simulator.logs import SimulatedLogs, read_truth, simulate
from ctxunits.pipelines.simulator.simulation import WORKLOADS, Simulation

__all__ = ["WORKLOADS", "SimulatedLogs", "Simulation", "read_truth", "simulate"]
