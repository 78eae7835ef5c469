"""The tables and the figure of the manual's page."""

import statistics
from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.timing import print_table

# The mean of five runs in the logs that Mocanu et al. publish with their code.
AUTHORS = {"SET": "82.6 (81.2-83.6)", "fixed sparse": "80.6 (79.8-81.1)", "dense": "82.0"}


def show(results, path):
    """Print a table for each experiment, and plot them side by side."""
    accuracies = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for result in results:
        for method, x, accuracy in result["points"]:
            accuracies[result["experiment"]][method][x].append(accuracy)
    views = {"set": show_set, "lenet": show_lenet, "lottery": show_lottery}
    views = {name: view for name, view in views.items() if name in accuracies}
    figure = Figure(figsize=(4.6 * len(views), 4.2), layout="constrained")
    for index, (name, view) in enumerate(views.items()):
        axes = figure.add_subplot(1, len(views), index + 1, ylabel="Test accuracy (%)")
        view(accuracies[name], axes)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
        print()
    figure.savefig(path, dpi=100)
    minutes = sum(result["seconds"] for result in results) / 60
    print(f"Mean (lowest-highest) over the seeds. {minutes:.0f} core-minutes. Plot: {path}")


def show_set(methods, axes):
    rows = [
        [name, cell(curve[max(curve)]), AUTHORS.get(name, "")] for name, curve in methods.items()
    ]
    print_table(["Network", "Here", "Authors' logs"], rows)
    for name, curve in methods.items():
        draw(axes, name, curve)
    axes.set(title="SET on 2,000 images", xlabel="Epoch")


def show_lenet(methods, axes):
    dense = methods.pop("dense")[0]
    sparsities = list(next(iter(methods.values())))
    rows = [[name, *map(cell, curve.values())] for name, curve in methods.items()]
    print_table(["Method", *(f"{sparsity:.0%}" for sparsity in sparsities)], rows)
    print(f"\nDense: {cell(dense)}")
    for name, curve in methods.items():
        draw(axes, name, {1 - sparsity: seeds for sparsity, seeds in curve.items()}, marker=".")
    use_density_axis(axes, [1 - sparsity for sparsity in sparsities], statistics.mean(dense))
    # A collapsed network would flatten all other curves.
    axes.set(title="LeNet-300-100", ylim=(max(axes.get_ylim()[0], min(dense) - 10), max(dense) + 1))


def show_lottery(methods, axes):
    ticket, control = methods["ticket"], methods["control"]
    rows = [["100%", cell(ticket[1]), ""]]
    rows += [[f"{kept:.1%}", cell(ticket[kept]), cell(seeds)] for kept, seeds in control.items()]
    print_table(["Weights kept", "Ticket", "Re-initialised"], rows)
    draw(axes, "ticket", ticket, marker=".")
    draw(axes, "re-initialised", control, marker=".")
    use_density_axis(axes, [1, *control], statistics.mean(ticket[1]))
    axes.set_title("Lottery ticket")


def cell(seeds):
    spread = f" ({min(seeds):.1f}-{max(seeds):.1f})" if len(seeds) > 1 else ""
    return f"{statistics.mean(seeds):.1f}{spread}"


def draw(axes, name, curve, **style):
    (line,) = axes.plot(
        list(curve), list(map(statistics.mean, curve.values())), label=name, **style
    )
    lowest, highest = (list(map(extreme, curve.values())) for extreme in (min, max))
    axes.fill_between(list(curve), lowest, highest, color=line.get_color(), alpha=0.15, linewidth=0)


def use_density_axis(axes, ticks, dense_accuracy):
    axes.axhline(dense_accuracy, color="black", linestyle="--", linewidth=1, label="dense")
    axes.set(xscale="log", xlabel="Weights kept (%)")
    axes.set_xticks(ticks, [f"{100 * tick:.3g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.invert_xaxis()
