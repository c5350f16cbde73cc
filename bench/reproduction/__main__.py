"""Repeat the experiments of the paper and the thesis, and write the page that compares their figures."""

import argparse
from pathlib import Path

import jinja2
import torch
from matplotlib.figure import Figure

from mmreg.diagnostics.timing import describe_environment

from . import published
from .experiments import BUDGETS, Experiments

TEMPLATE_PATH = Path(__file__).with_name("page.md.jinja")
DEFAULT_PAGE_PATH = Path(__file__).parents[2] / "docs" / "reproduction.md"


def plot_volumes(volumes, path):
    """Write a scatter plot of the pairs (labelled volume, warped volume) in `volumes`."""
    figure = Figure((4, 4), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.scatter(*zip(*volumes, strict=True))
    axes.set(xlabel="labelled LV volume at ED (mL)", ylabel="volume of the warped ES label (mL)")
    figure.savefig(path, dpi=150)


def render_page(results, budget_name, cpu_seconds, environment):
    """Return the Markdown page for the results of `Experiments.run_all`, measured in `environment`."""
    template = jinja2.Template(
        TEMPLATE_PATH.read_text(encoding="utf-8"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    hardware, versions = environment
    return template.render(
        **results,
        published=published,
        budget_name=budget_name,
        budget=BUDGETS[budget_name],
        cpu_seconds=cpu_seconds,
        hardware=hardware,
        versions=versions,
    )


def main():
    parser = argparse.ArgumentParser("python -m bench.reproduction", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with acdc/ and sunnybrook/")
    parser.add_argument("--full", action="store_true", help="use the published networks and schedules")
    parser.add_argument(
        "--work", type=Path, default=Path("out/reproduction"), help="the directory that caches the results"
    )
    parser.add_argument("--page", type=Path, default=DEFAULT_PAGE_PATH, help="the Markdown file to write")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    options = parser.parse_args()

    budget_name = "full" if options.full else "small"
    if options.device == "cpu" and not options.full:
        torch.set_num_threads(1)
    cache_directory = options.work / budget_name
    experiments = Experiments(
        options.data, cache_directory, BUDGETS[budget_name], torch.device(options.device)
    )
    results = experiments.run_all()
    plot_volumes(results["paper"]["ACDC 3D"]["volumes"], cache_directory / "volumes.png")
    page = render_page(results, budget_name, experiments.sum_cpu_seconds(), describe_environment())
    options.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
