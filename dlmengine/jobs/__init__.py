"""Batch jobs: any number of rows in flat memory, to an output that a rerun resumes."""

from dlmengine.jobs.inputs import Inputs
from dlmengine.jobs.job import Job
from dlmengine.jobs.log import JobLog
from dlmengine.jobs.ranks import Rank

__all__ = ["Inputs", "Job", "JobLog", "Rank"]
