from alignment.spec.job import IGNORED_LABEL, Job

__all__ = ["IGNORED_LABEL", "Job"]
