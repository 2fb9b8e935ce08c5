"""Prints tau-bench's retail tasks, for tau_retail.py."""

import json

from tau_bench.envs.retail import MockRetailDomainEnv
from tau_bench.envs.user import LLMUserSimulationEnv

shop = MockRetailDomainEnv("human", task_index=0)
for index, task in enumerate(shop.tasks):
    customer = LLMUserSimulationEnv.build_system_prompt(None, task.instruction)
    row = {"id": f"retail-{index}", "index": index, "system": shop.wiki, "prompt": "Hello.", "customer": customer}
    print(json.dumps(row))
