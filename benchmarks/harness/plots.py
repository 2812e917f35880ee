"""Plots the learning curves of each variant in a case."""


def get_curve(history, key="eval/mean_return"):
    return [[row["steps"], row[key]] for row in history if key in row]


def plot_curves(tasks, y_label):
    """Returns a figure. `tasks` maps each subplot title to {variant: one curve per seed}."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3.2), layout="constrained")
    for axes, (title, variants) in zip(figure.subplots(1, len(tasks)), tasks.items(), strict=True):
        for colour, (variant, curves) in enumerate(variants.items()):
            for seed_index, points in enumerate(curves):
                steps, values = [x[0] / 1000 for x in points], [x[1] for x in points]
                axes.plot(
                    steps, values, f"C{colour}", alpha=0.7, label=None if seed_index else variant
                )
        axes.set(title=title, xlabel="Thousand steps", ylabel=y_label)
        axes.legend(fontsize="small")
    return figure
