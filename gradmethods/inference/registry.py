"""The kinds of inference, by name."""

from gradmethods.inference.base import Inference
from gradmethods.inference.exact import Exact
from gradmethods.inference.gibbs import Gibbs
from gradmethods.inference.mean_field import MeanField
from gradmethods.inference.reweighted import Bethe, Counting, TreeReweighted
from gradmethods.inference.truncated import Truncated
from gradmethods.specs import build, look_up, parse_spec

INFERENCES: dict[str, type[Inference]] = {
    "bethe": Bethe,
    "trw": TreeReweighted,
    "counting": Counting,
    "meanfield": MeanField,
    "truncated": Truncated,
    "exact": Exact,
    "gibbs": Gibbs,
}


def make_inference(spec: str) -> Inference:
    """From text such as `trw[rho=0.5]`, or `truncated[inference=trw,rho=0.5,sweeps=10]`."""
    name, options = parse_spec(spec)
    kind = look_up("inference", name, INFERENCES)
    if kind is not Truncated:
        return build(kind, options)

    # All the options but its own two are those of the inference that it cuts short.
    inner = look_up("inference", str(options.pop("inference", "bethe")), INFERENCES)
    if "sweeps" not in options:
        raise ValueError(f"{spec!r} needs a number of sweeps: write truncated[sweeps=10,...]")
    sweeps = options.pop("sweeps")
    return build(Truncated, {"inference": build(inner, options), "sweeps": sweeps})
