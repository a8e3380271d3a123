"""What `explain` measures, and how it reads as text."""

from tilewright.profiling.explanation import Explanation
from tilewright.profiling.timing import explain, measure_bandwidth, measure_peak

__all__ = ["Explanation", "explain", "measure_bandwidth", "measure_peak"]
