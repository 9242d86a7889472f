"""Draw the figure on the README and the book's first page: ``python -m tools.cover_figure``."""

from pathlib import Path

import matplotlib.pyplot as plt

import bci_helpers as bci

FIGURE = Path(__file__).parents[1] / "book" / "_static" / "cover.png"
METHODS = {
    "IPTW": "iptw",
    "Liao–Zigler": "liao_zigler",
    "G-computation": "g_computation",
    "Entropic tilting": "entropic_tilting",
    "Balanced bootstrap, splines": "balanced_bootstrap",
    "Stack + one-step (the default)": "one_step",
}

if __name__ == "__main__":
    nets = bci.simulate.mosquito_nets_truth(bci.load("mosquito_nets"))
    effects = {
        label: bci.estimate(
            nets.data,
            treatment=nets.treatment,
            outcome=nets.outcome,
            covariates=["income", "health", "temperature"],
            method=method,
            seed=1,
        )
        for label, method in METHODS.items()
    }
    bci.plot.use_style()
    axes = plt.subplots(figsize=(7, 2.6))[1]
    label = "Effect of a mosquito net on malaria risk (points)"
    bci.plot.forest(effects, truth=nets.ate, truth_name="True effect", label=label, ax=axes)
    plt.savefig(FIGURE, dpi=130)
