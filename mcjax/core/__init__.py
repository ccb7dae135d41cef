"""The data and the small functions that every layer uses."""

from mcjax.core.counts import Count
from mcjax.core.episodes import Episodes, Metrics
from mcjax.core.faults import Cause, Fault
from mcjax.core.guards import unguarded
from mcjax.core.labels import Labels
from mcjax.core.packing import Steps
from mcjax.core.pytree import assign, replace, static, struct
from mcjax.core.trajectory import Step, Trajectory
