"""No files import each other in a circle. `make lint` checks the order of the folders."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("mmlab", cache_dir=None)  # it sees imports inside functions too
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("mmlab.core.finding") < order.index("mmlab.diagnosis.verdict")
