"""Runs a Ray task on each node of a cluster, and prints where each one ran.

gradhive run --num-workers 3 -- python examples/ray/nodes.py
"""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import gradhive.ray


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def driver() -> list[str]:
    names = {node["NodeID"]: node["NodeName"] for node in ray.nodes()}
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in names]
    tasks = [ray.remote(own_node).options(scheduling_strategy=place).remote() for place in places]
    return sorted(names[node] for node in ray.get(tasks))


if __name__ == "__main__":
    if (names := gradhive.ray.run(driver)) is not None:
        print("A task ran on", ", ".join(names))
