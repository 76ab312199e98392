"""The options that both commands have."""

import click

where = click.option(
    "--where",
    multiple=True,
    metavar="CONDITION",
    help="Keep the runs whose hparam, metric or status passes, as in lr=0.1 or 'val/loss<2'. "
    "May be repeated.",
)
group_by = click.option(
    "--group-by",
    multiple=True,
    metavar="HPARAM",
    help="Show the mean and the standard deviation of the runs that share this hparam. "
    "May be repeated.",
)
