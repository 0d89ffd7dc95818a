"""Batch jobs: any number of rows in flat memory, to an output that a rerun resumes."""

from dlmengine.engine.jobs.inputs import Inputs
from dlmengine.engine.jobs.job import Job
from dlmengine.engine.jobs.ledger import Ledger
from dlmengine.engine.jobs.ranks import Rank

__all__ = ["Inputs", "Job", "Ledger", "Rank"]
