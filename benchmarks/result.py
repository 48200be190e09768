"""What is measured for one case, and whether it meets its must."""

from __future__ import annotations

from dataclasses import dataclass, field

from benchmarks.case import Case

# A wrong answer must not count as a fast one. This is a coarse guard: the numerics test belongs to the test suite.
_HARMLESS_ERROR = {"fp32": 1e-4, "tf32": 1e-3, "bf16": 2**-8, "autocast": 2**-8}


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: float  # in one call
    microseconds: float  # of all those launches


@dataclass
class Result:
    """Each dict is keyed by contender."""

    device_us: dict[str, float] = field(default_factory=dict)
    wall_us: dict[str, float] = field(default_factory=dict)
    host_us: dict[str, float] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)
    peak_mib: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, list[Kernel]] = field(default_factory=dict)
    regions: int = 0
    explanation: str | None = None
    failure: str | None = None

    def speedup(self, over: str = "inductor", wall: bool = False) -> float | None:
        """That contender's time over fxfuse's, if both were measured."""
        times = self.wall_us if wall else self.device_us
        return times[over] / times["fxfuse"] if over in times and "fxfuse" in times else None

    def misses(self, case: Case) -> list[str] | None:
        """What keeps the case from meeting its must; None if it has none, or if what it needs was not measured."""
        if self.failure:
            return ["failed"]
        if self.wrong(case):
            return ["wrong result"]
        if case.must is None or (speedup := self.speedup(case.must.over)) is None:
            return None
        wall = self.speedup(case.must.over, wall=True)
        missed = {
            "speed": speedup < case.must.speedup,
            "wall time": wall is not None and wall < case.must.speedup,
            "memory": case.must.peak_mib is not None and self.peak_mib["fxfuse"] > case.must.peak_mib,
            "not fused": case.must.speedup >= 1 and not self.regions,
        }
        return [what for what, happened in missed.items() if happened]

    def wrong(self, case: Case) -> bool:
        """Whether fxfuse's error is over twice both eager's and Inductor's, and too large to be rounding."""
        rivals = (2 * self.error.get(name, 0) for name in ("eager", "inductor"))
        return self.error.get("fxfuse", 0) > max(_HARMLESS_ERROR[case.precision], *rivals)
