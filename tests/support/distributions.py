"""Installing a distribution by writing its metadata, as pip would."""

import textwrap


def install(site, distribution, source, entry_points, requires=(), group="traincore.plugins"):
    """`entry_points` maps each name to an attribute of the module that holds `source`."""
    module = distribution.replace("-", "_")
    metadata = site / f"{module}-1.2.dist-info"
    metadata.mkdir(parents=True)
    (site / f"{module}.py").write_text(textwrap.dedent(source))
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {distribution}",
        "Version: 1.2",
        "Summary: For a test.",
    ]
    lines += [f"Requires-Dist: {requirement}" for requirement in requires]
    (metadata / "METADATA").write_text("\n".join(lines) + "\n")
    points = [f"{name} = {module}:{attribute}" for name, attribute in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *points]) + "\n")
