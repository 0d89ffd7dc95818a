"""Generation: from requests to samples."""

from dlmengine.engine.engine import Engine
from dlmengine.engine.requests import Request, Sample

__all__ = ["Engine", "Request", "Sample"]
