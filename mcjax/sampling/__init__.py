"""Generating episodes: in many lanes at once, or one at a time."""

from mcjax.sampling.actor import Actor
from mcjax.sampling.behavior import Behavior, Starts, WarmStarts, ready_behavior
from mcjax.sampling.reached import Reached
