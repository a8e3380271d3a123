"""An LSTM with integer weights, which quantises its input and its state in each run."""

from tilewright.jit import FLOAT32
from tilewright.ops.operator import Site, Spec
from tilewright.ops.recurrent import LSTM, GateWeights
from tilewright.routines.formats.dynamic_levels import DynamicLevels
from tilewright.runtime.array import Array


class IntegerLSTM(LSTM, kind="IntegerLSTM"):
    """An LSTM whose W and R are int8 or int16, less their zero points. Their scales [direction, gate] come first."""

    def infer(  # type: ignore[override]
        self, w_scales: Spec, r_scales: Spec, x: Spec, w: Spec, r: Spec, *optional: Spec | None
    ) -> list[Spec]:
        return super().infer(x, Spec(FLOAT32, w.shape), Spec(FLOAT32, r.shape), *optional)

    def lower(  # type: ignore[override]
        self, site: Site, w_scales: Array, r_scales: Array, x: Array, w: Array, r: Array, *optional: Array | None
    ) -> list[Array]:
        def scaled(weights: Array, scales: Array) -> GateWeights:
            return GateWeights(weights, DynamicLevels.for_weights(site.planner.target, weights.dtype), scales)

        return self.lower_with(site, x, scaled(w, w_scales), scaled(r, r_scales), *optional)
