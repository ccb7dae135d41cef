"""What a run gives back."""

from mcjax.results.estimates import Estimates
from mcjax.results.result import History, Result
