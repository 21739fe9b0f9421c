"""Results and workers for tests that need no real timing."""

from pathlib import Path

from pointattn.profiling.meters import Turn
from pointattn.profiling.results import Measurement, Results

VERSION_1 = Path(__file__).with_name("results_v1.json")


def results_of(*measurements, **fields):
    machine = {"device": "cpu", "hardware": "a processor", "pointattn": "0.1.0", "torch": "2.11.0"}
    return Results("pointattn profile", "2027-01-02 12:00", machine, "terrain", measurements=[*measurements], **fields)


def measured(trial, **fields):
    return Measurement(trial.case, trial.contender, trial.mode, **fields)


def timed(ms=2.0, waiting=0.0):
    """What a job yields for a turn of timing."""
    return {"turn": Turn(3.0, [ms], waiting=waiting)}


def scripted_workers(monkeypatch, answer):
    """Has `answer(job name, subject)` stand in for the jobs of every worker. Returns the log of what was asked."""
    log = []

    class ScriptedWorker:
        def __init__(self, memory_bytes, **environment):
            self.environment, self.running, self.closed = environment, False, False

        def run(self, job, subject, site, timeout):
            self.running = True
            log.append((job.__name__, subject, self, timeout))
            fields = {"copy GB/s": 9.0} if job.__name__ == "ceilings" else answer(job.__name__, subject)
            self.running = fields.get("status") != "timed out"
            return fields

        def close(self):
            self.running, self.closed = False, True

    monkeypatch.setattr("pointattn.profiling.runner.Worker", ScriptedWorker)
    return log
