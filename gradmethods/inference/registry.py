"""The kinds of inference, by name."""

from gradmethods.inference.base import Inference
from gradmethods.inference.exact import Exact
from gradmethods.inference.gibbs import Gibbs
from gradmethods.inference.mean_field import MeanField
from gradmethods.inference.reweighted import Bethe, Counting, TreeReweighted
from gradmethods.specs import build, look_up, parse_spec

INFERENCES: dict[str, type[Inference]] = {
    "bethe": Bethe,
    "trw": TreeReweighted,
    "counting": Counting,
    "meanfield": MeanField,
    "exact": Exact,
    "gibbs": Gibbs,
}


def make_inference(spec: str) -> Inference:
    """From text such as `trw[rho=0.5]`."""
    name, options = parse_spec(spec)
    return build(look_up("inference", name, INFERENCES), options)
