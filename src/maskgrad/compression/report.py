"""The result of `compress`."""

from dataclasses import dataclass

# Below these, a model has usually lost accuracy too.
_GOOD_AGREEMENT = {"same top class": 0.9, "cosine similarity": 0.95}


@dataclass(frozen=True, repr=False)
class CompressionReport:
    """What `mg.compress` did. It prints as a table, and `mg.plot` draws `kept`.

    Each pair is (before, after).

    Attributes:
        how: `"shrink"` or `"sparse"`.
        speedup: The measured ratio of `seconds`. For `"sparse"`, it is that of `mg.fuse(model)`.
        seconds: The time of a call on the first batch.
        bytes: The size of the parameters and buffers.
        macs: The multiply-adds on the first batch.
        agreement: How alike the two models' outputs are, on inputs that no stage saw.
        agreement_kind: `"same top class"` for class scores, and otherwise `"cosine similarity"`.
        error: On the same inputs, the norm of the output's change over the norm of the output.
        evaluation: What `evaluate` returned, or None.
        kept: The fraction of each weight's elements that stayed, by its name in the original.
        steps: The number of steps that recovery took.
        stages: The seconds that each stage took, by its name.
    """

    how: str
    speedup: float
    seconds: tuple[float, float]
    bytes: tuple[int, int]
    macs: tuple[int, int]
    agreement: float
    agreement_kind: str
    error: float
    evaluation: tuple[object, object] | None
    kept: dict[str, float]
    steps: int
    stages: dict[str, float]

    def __repr__(self) -> str:
        rows = [
            ("", "before", "after", ""),
            (
                "ms a batch",
                *(f"{1e3 * s:,.2f}" for s in self.seconds),
                f"{self.speedup:.2f}x faster",
            ),
            ("MB", *(f"{n / 1e6:,.2f}" for n in self.bytes), _share(self.bytes)),
            ("multiply-adds", *(f"{n:,}" for n in self.macs), _share(self.macs)),
            (self.agreement_kind, "", f"{self.agreement:.1%}", "on held-out inputs"),
            ("output error", "", f"{self.error:.1%}", "on held-out inputs"),
        ]
        if self.evaluation is not None:
            shown = (f"{x:.4g}" if isinstance(x, float) else str(x) for x in self.evaluation)
            rows.append(("evaluate", *shown, ""))
        minutes = sum(self.stages.values()) / 60
        rows.append(("minutes", "", f"{minutes:.1f}", f"with {self.steps:,} steps of recovery"))
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        lines = [f"{w:<{a}}   {x:>{b}}   {y:>{c}}   {z}".rstrip() for w, x, y, z in rows]
        if self.agreement < _GOOD_AGREEMENT[self.agreement_kind]:
            lines.append(
                "The outputs have changed a lot, so check the accuracy. A milder target helps "
                "most, then more inputs and more minutes=."
            )
        return "\n".join(lines)


def _share(pair: tuple[int, int]) -> str:
    return f"{pair[1] / max(pair[0], 1):.0%} kept"
