"""Stands in for the process in which benchmarks/accelerator.py runs its workloads."""

import os


def serve(names, tiny, pipe):
    for name in names:
        if name == "crash":
            os._exit(9)
        problems = {"kernel": "it is wrong"} if name == "wrong" else {}
        pipe.send({"problems": problems, "process": os.getpid()})
