"""The graph of imports. `make lint` checks its layers."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and those for annotations do not. A `CycleError` names the modules."""
    graph = grimp.build_graph(
        "trapezia", "trapezia.kernels", exclude_type_checking_imports=True, cache_dir=None
    )
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "trapezia.train.engine" in imports["trapezia.train.launch"]  # which it imports in a function
    TopologicalSorter(imports).prepare()
