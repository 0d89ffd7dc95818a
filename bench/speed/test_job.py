"""A batch job's own cost: reading, checking, grouping, locking, writing and syncing."""

import json
import time
from contextlib import closing

from dlmengine import Engine
from dlmengine.jobs import Inputs, Job, JobLog, Rank
from dlmengine.runtime import Scheduler


def test_job_overhead(case, tmp_path, monkeypatch):
    """Both times come from one run, so the machine's drift cancels."""
    engine = Engine.load()
    rows, length, batch_size = case.size((40, 28, 8), (4, 2, 2))
    prompts = engine.recipe.sweep["prompts"]
    source = tmp_path / "prompts.jsonl"
    lines = (json.dumps({"prompt": prompts[i % len(prompts)], "id": i}) for i in range(rows))
    source.write_text("\n".join(lines))
    inside, step = [], Scheduler.step

    def timed(scheduler):
        started = time.perf_counter()
        ran = step(scheduler)
        inside.append(time.perf_counter() - started)
        return ran

    monkeypatch.setattr(Scheduler, "step", timed)
    output = tmp_path / "out.jsonl"

    def play(seed):
        inside.clear()
        started = time.perf_counter()
        with (
            closing(Inputs.read(str(source))) as inputs,
            closing(JobLog(output, Rank(), overwrite=True)) as ledger,
        ):
            call = engine.options(seed=seed, keywords={"length": length})
            Job(engine, call, inputs, batch_size=batch_size).write(ledger)
        return {"job": time.perf_counter() - started, "engine": sum(inside)}

    label = f"{engine.identity.id}: {rows} × {length}, batches of {batch_size}"
    case.time(label, play, rounds=3, warm_up=False)
    case.ratio("job", "engine", at_most=1.03)
    assert len(output.read_text().splitlines()) == rows
