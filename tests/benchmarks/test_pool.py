import functools
import importlib
import itertools

from benchmarks import pool

# Workers import their handler by name, so it lives in a file of its own. It writes down when it is at work.
HANDLER = """
import os, time

class Handler:
    def __init__(self, journal):
        self.journal = journal

    def work(self, what):
        for event in ("begin", "end"):
            with open(self.journal, "a") as file:
                print(event, what, self.name, file=file)
            time.sleep(0.02)

    def prepare(self, name):
        self.name = name
        if name == "raises":
            raise ValueError("no such layer")
        if name == "crashes":
            os._exit(7)
        if name == "hangs":
            time.sleep(600)
        self.work("prepare")

    def measure(self):
        self.work("measure")
        return self.name.upper()

    def release(self):
        self.work("release")
"""


def test_rounds_respect_workers_and_memory_and_put_slow_jobs_together():
    jobs = [pool.Job(name, gib, 1) for name, gib in zip("abcde", (6, 6, 1, 1, 99), strict=True)]
    batches = pool.rounds([*jobs, pool.Job("slow", 1, 3)], workers=3, gib=10 + 3 * pool.CONTEXT_GIB)
    assert [[job.name for job in batch] for batch in batches] == [["slow", "a", "c"], ["b", "d"], ["e"]]


def test_measuring_is_exclusive_and_a_failure_loses_no_other_job(tmp_path, monkeypatch):
    (tmp_path / "journalling_handler.py").write_text(HANDLER)
    monkeypatch.syspath_prepend(tmp_path)
    journal = tmp_path / "journal"
    handler = functools.partial(importlib.import_module("journalling_handler").Handler, journal)
    names = [["a", "raises", "b"], ["crashes", "c", "hangs"], ["d", "e"]]
    batches = [[pool.Job(name, 0, 1 if name == "hangs" else 120) for name in batch] for batch in names]

    answers = dict(pool.run(batches, handler, log=lambda message: None))

    assert [answers[name] for name in "abcde"] == list("ABCDE")
    assert "ValueError: no such layer" in answers["raises"].reason
    assert "exit code 7" in answers["crashes"].reason
    assert "no answer in 1 s" in answers["hangs"].reason
    events = [line.split() for line in journal.read_text().splitlines()]
    at_work = itertools.accumulate(1 if event == "begin" else -1 for event, _, _ in events)
    during_measures = [count for count, (_, what, _) in zip(at_work, events, strict=True) if what == "measure"]
    assert during_measures == [1, 0] * 5
