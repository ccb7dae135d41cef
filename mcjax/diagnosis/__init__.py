"""Reasons to doubt a result, each with its remedy."""

from mcjax.diagnosis.audit import Audit, Readings
from mcjax.diagnosis.signs import control_signs, prediction_signs, terminal_starts, uneven_weights
