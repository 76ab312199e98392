"""A record as the training thread hands it over."""

from traincore._loop.means import Entry
from traincore._records import Media

Draft = tuple[int, int, float, str, list[Entry], dict[str, Media] | None]
"""Step, epoch, time, phase, what was logged, and media. A plain tuple, as each step makes one."""
