"""A GPU's size and number, from the names that people and nvidia-smi give it."""

import pytest

from mmlab.core.gpus import GIB, GPUS, find_gpu, gpu_count, memory_sizes


@pytest.mark.parametrize(
    ("name", "card", "sizes"),
    [
        ("NVIDIA GH200 480GB", "GH200", [96]),
        ("GH200 480 GB", "GH200", [96]),
        ("NVIDIA GH200 144G HBM3e", "GH200", [144]),
        ("A100", "A100", [40, 80]),
        ("4x NVIDIA A100-SXM4-80GB", "A100", [80]),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "A100", [40]),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "H100", [10]),
        ("NVIDIA A10-8Q", "A10", [8]),
        ("A100 MIG", "A100", []),
        ("NVIDIA H100 NVL", "H100", [94]),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090", [16]),
        ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", "RTX 3080", [8, 16]),
        ("NVIDIA RTX A5000 Laptop GPU", "A5000", []),
        ("NVIDIA GeForce RTX 3060 Ti", "RTX 3060", [8]),
        ("RTX 4090 48GB", "RTX 4090", [48]),
        ("8xH100 640GB", "H100", []),
        ("MI300X 192GB", None, [192]),
        ("a potato", None, []),
    ],
)
def test_a_name_gives_the_card_and_its_sizes(name, card, sizes):
    gpu = find_gpu(name)
    assert (gpu and gpu.name, list(memory_sizes(name))) == (card, sizes)
    for size, reported in memory_sizes(name).items():
        assert 0.9 * size < reported / GIB <= size


def test_every_card_in_the_table_is_found_by_its_own_name():
    assert tuple(find_gpu(gpu.name) for gpu in GPUS) == GPUS


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("8 x NVIDIA H100", 8),
        ("2xL4", 2),
        ("A100 80GB x4", 4),
        ("RTX 4090", None),
        ("MI300X", None),
    ],
)
def test_a_name_may_give_the_number_of_gpus(name, count):
    assert gpu_count(name) == count
