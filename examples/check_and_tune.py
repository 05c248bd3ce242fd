"""Validate a TileShape, then find the fastest one."""

import ascendsim as sim

x = sim.spec((4096, 4096), "bf16")

verdict = sim.check("add", x, x, tile=(256, 128))
print(verdict, end="\n\n")
print(sim.tune("add", x, x, tile=verdict.suggestion, top=3))
