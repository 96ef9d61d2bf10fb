"""The cost model's constants for cards that this project has not timed.

`python -m bench.calibrate` fits them to times that others have published for their own kernels:
AITER's at commit e4048607, and those of aiconfigurator-core 0.12.0. `kcc.lower.plan.Constants` says
what each means, and those that are not here are `kcc.lower.search.estimate.ASSUMED`.
"""

CALIBRATED = (
    "work_percent",
    "memory_percent",
    "latency_cycles",
    "start_cycles",
    "tile_cycles",
    "promotion_percent",
)
_UNDERFILLED_CYCLES = 8000
"""Not fitted, since the published times are all of winners. Where few tiles would leave units idle,
vendors' tuners split K, so the model is made to prefer that to the launch that it costs."""


def _costs(
    *values: int, underfilled_cycles: int = _UNDERFILLED_CYCLES
) -> tuple[tuple[str, int], ...]:
    return *zip(CALIBRATED, values, strict=True), ("underfilled_cycles", underfilled_cycles)


A100 = _costs(93, 127, 1980, 848, 1556, 100)
L40S = _costs(122, 103, 3810, 593, 1556, 136)
B200 = _costs(80, 105, 800, 5053, 1167, 100)
B300 = _costs(80, 110, 800, 3980, 1167, 100)
RTX_PRO_6000 = _costs(96, 98, 840, 5306, 3431, 136)
MI300X = _costs(162, 200, 3312, 8970, 2818, 200)
_CDNA4 = 154, 128, 4000, 1990, 4668, 121
MI355X = _costs(*_CDNA4)
GFX1250 = _costs(*_CDNA4, underfilled_cycles=2 * _UNDERFILLED_CYCLES)
"""Nobody has published times. With twice the bandwidth, an idle unit wastes twice as much."""
