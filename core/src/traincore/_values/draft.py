"""A record as the training thread hands it over."""

from traincore._types.records import Media
from traincore._values.means import Entry

Draft = tuple[int, int, float, str, list[Entry], dict[str, Media] | None]
"""Step, epoch, time, phase, what was logged, and media. A plain tuple, as each step makes one."""
