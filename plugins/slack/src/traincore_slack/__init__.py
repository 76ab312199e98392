"""The `slack` plugin of traincore: tells a channel how the run is going."""

from traincore_slack._sink import Slack

__all__ = ["Slack"]
