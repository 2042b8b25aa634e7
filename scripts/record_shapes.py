"""Count the weights of the models in mmlab/facts/shapes.json.

To add a model, add a line with its hub id and {"config": ...}, holding the sizes from its
config.json, and run this script. transformers builds each model on the meta device.
tests/unit/test_memory_counts.py compares the totals with the published ones.
"""

import json

from mmlab.models.shape import BUILT_IN_FILE, built_in
from mmlab.models.weights import add_up, config_tensors


def main():
    lines = []
    for name, entry in built_in().items():
        weights = add_up(config_tensors(entry["config"]))
        print(f"{weights.parameters:>16,} {name}")
        counted = {"config": entry["config"], "floats": weights.floats}
        lines.append(f"{json.dumps(name)}: {json.dumps(counted)}")
    BUILT_IN_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
