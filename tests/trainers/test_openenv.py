"""The rollout loop of TRL's harness trainer, from its sessions to its advantages. An Engine stands in for vLLM."""

import multiprocessing
import queue
import threading
from functools import partial

import accelerate
import trl
from interpose import Engine
from interpose.integrations.trl import dataset
from interpose.integrations.trl_harness import Sessions
from policy import CALL, LOST, TASK, WON
from trl.experimental.async_grpo.openenv_harness import HarnessAsyncGRPOTrainer


def test_the_harness_trainer_gets_every_row_and_the_right_advantages(folder, policy):
    accelerate.PartialState()
    samples = queue.Queue()
    with Engine(lambda prompt: policy(prompt.rollout_id, prompt.token_ids), policy.tokenizer) as engine:
        config = trl.AsyncGRPOConfig(
            str(folder),
            num_generations=4,
            max_concurrent_rollouts=4,
            vllm_server_base_url=engine.url,
            use_cpu=True,
            bf16=False,
        )
        loop = HarnessAsyncGRPOTrainer.loop_cls(
            harness_session_factory=partial(Sessions, model_url=engine.url, interceptors=["guard.py"]),
            config=config,
            model_name="policy",
            dataset=dataset([{"prompt": f"Task {i}", **TASK} for i in range(100)]),
            reward_funcs=[],
            processing_class=policy.tokenizer,
            eos_token_ids=[policy.tokenizer.eos_token_id],
            rollout_buffer=samples,
            model_version_value=multiprocessing.Value("i", 3),
            token_allowance=multiprocessing.Value("d", 1e9),
            heartbeat_value=multiprocessing.Value("d", 0),
            failed_event=threading.Event(),
            exception_info_queue=queue.Queue(),
            metrics_queue=queue.Queue(),
        )
        running = threading.Thread(target=loop._run)
        running.start()
        try:
            group = [samples.get(timeout=120) for _ in range(3)]
        finally:
            loop._loop.call_soon_threadsafe(loop._stop_event.set)
            running.join()

    assert len({sample.group_id for sample in group}) == 1
    # This trainer divides by the deviation of the group itself, not by that of a sample from it.
    sequences = [(s.input_ids, s.completion_mask, s.old_log_probs, s.advantage * (2 / 3) ** 0.5) for s in group]
    # It joins two rows if one goes on from the other.
    policy.check(sequences, expected={CALL + "Solved.": WON, "No.": LOST, CALL + "Rude.": WON})
