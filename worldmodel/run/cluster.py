"""A queued job is a pickle, which names its class by this path."""

from worldmodel.cluster.jobs import ShardJob

__all__ = ["ShardJob"]
