"""Methods that go wrong in each of the ways that a sweep must survive."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gradmethods as gm


@dataclass(frozen=True)
class Bad(gm.GradientMethod):
    how: str = "prints"
    gate: str = ""

    def compute(self, solution, g):
        match self.how:
            case "hangs":
                time.sleep(3600)
            case "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hoards":
                hoard = [np.ones(2**24) for _ in range(8)]
                time.sleep(len(hoard))
            case "raises":
                raise KeyError("oops")
            case "lies":
                return gm.Gradient(1.01 * gm.BackBP().compute(solution, g).values)
            case "waits":
                Path(f"{self.gate}.reached").write_text(f"{os.getpid()} {os.getppid()}")
                while not Path(self.gate).exists():
                    time.sleep(0.05)
            case "prints":
                print("noise on standard output", flush=True)
        return gm.BackBP().compute(solution, g)
