"""slime's own arguments, rollout loop and conversion to training data. Only its SGLang is a stand-in."""

import argparse
import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, chain
from types import SimpleNamespace

import numpy
import pytest
import yaml
from interpose.integrations import slime as plug_in
from policy import TASK, routing
from slime.ray.rollout import RolloutManager
from slime.rollout.sglang_rollout import generate_rollout
from slime.utils.arguments import get_slime_extra_args_provider
from slime.utils.eval_config import EvalDatasetConfig
from slime.utils.http_utils import init_http_client
from slime.utils.misc import load_function
from slime.utils.types import Sample


def packed(numbers):
    return base64.b64encode(numpy.array(list(numbers), numpy.int32).tobytes()).decode()


@pytest.fixture(scope="module")
def sglang(policy):
    aborted = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            reply = {"workers": [{"url": f"http://127.0.0.1:{self.server.server_port}"}]}
            if self.path == "/abort_request":
                aborted.set()
            elif self.path == "/generate":
                reply = {"meta_info": self.generate(request["input_ids"])}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def generate(self, ids):
            if "Slow" in policy.tokenizer.decode(ids):
                aborted.wait()
                return {"finish_reason": {"type": "abort"}}
            made = policy(self.headers["X-SMG-Routing-Key"], ids)
            return {
                "output_token_logprobs": [[p, token, None] for token, p in zip(made.token_ids, made.logprobs)],
                "finish_reason": {"type": made.finish_reason},
                "weight_version": str(made.version),
                "routed_experts": packed(made.routed_experts.flat),
                "top_p_token_ids": packed(chain(*made.kept_sets)),
                "top_p_token_offsets": packed(accumulate(map(len, made.kept_sets), initial=0)),
            }

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def args(model, examples, sglang):
    parser = get_slime_extra_args_provider()(argparse.ArgumentParser())
    flags = f"""--hf-checkpoint {model} --rollout-batch-size 2 --over-sampling-batch-size 3 --n-samples-per-prompt 4
        --rollout-top-p 0.9 --rollout-max-response-len 300 --use-rollout-routing-replay --rollout-num-gpus 1"""
    args = parser.parse_args(flags.split())
    # These come from the arguments of Megatron and SGLang.
    vars(args).update(num_layers=2, moe_router_topk=2, moe_layer_freq=1, sglang_dp_size=1, sglang_server_concurrency=64)
    args.load_debug_rollout_data = None
    # A rollout that finds either file in its workspace fails its check.
    workspace = model.parent / "workspace"
    workspace.mkdir()
    (workspace / "train.jsonl").touch()
    (workspace / "held-out.jsonl").touch()
    args.prompt_data = f"{workspace}/train.jsonl@[:100]"
    args.eval_datasets = [EvalDatasetConfig("held-out", f"{workspace}/held-out.jsonl")]
    vars(args).update(yaml.safe_load((examples / "slime.yaml").read_text()))
    args.interpose["workspace"] = workspace
    args.sglang_router_ip, args.sglang_router_port = "127.0.0.1", sglang
    init_http_client(args)
    return args


def test_slime_gets_every_row_and_the_right_advantages_and_can_abort(args, policy):
    task = {"check": TASK["check"] + " && ! test -e train.jsonl && ! test -e held-out.jsonl"}
    groups = [
        [Sample(group_index=g, index=4 * g + i, prompt=text, metadata=dict(task)) for i in range(4)]
        for g, text in enumerate(["A", "Slow", "B"])
    ]
    source = SimpleNamespace(get_samples=lambda _: groups)
    manager = SimpleNamespace(args=args, generate_rollout=generate_rollout, data_source=source)
    manager.custom_reward_post_process_func = load_function(args.custom_reward_post_process_path)
    manager.custom_convert_samples_to_train_data_func = None
    own = RolloutManager.__ray_actor_class__
    manager._post_process_rewards = lambda samples: own._post_process_rewards(manager, samples)

    samples, _ = own._get_rollout_data(manager, 0)
    data = own._convert_samples_to_train_data(manager, samples)

    responses = [ids[-length:] for ids, length in zip(data["tokens"], data["response_lengths"])]
    policy.check(zip(responses, data["loss_masks"], data["rollout_log_probs"], data["rewards"]), groups=2)
    assert len(samples) == 10 and len(set(data["rollout_ids"])) == 8
    for sample, response in zip(samples, responses):
        assert sample.rollout_routed_experts.tolist() == routing(sample.tokens).tolist()
        trained = [token for token, trains in zip(response, sample.loss_mask) if trains]
        assert sample.rollout_top_p_token_ids == [each for token in trained for each in (token, token + 1)]
    assert ["3", "4", "3"] in [sample.weight_versions for sample in samples]

    # The group that slime did not wait for is sealed as interrupted, and was not sampled again and again.
    server = plug_in._players[0].result().server
    while list(server.summaries(status="open")):
        time.sleep(0.01)
    assert [each.status for each in server.summaries() if each.task["prompt"] == "Slow"] == ["interrupted"] * 4

    assert len({(each.task_id, each.task["prompt"]) for each in server.summaries()}) == 3
    assert len({each.task_id for each in server.summaries()}) == 3

    # The check can fail: slime's own normalisation takes the whole batch for one group.
    manager.custom_reward_post_process_func = None
    _, wrong = own._post_process_rewards(manager, samples)
    with pytest.raises(AssertionError):
        policy.check(zip(responses, data["loss_masks"], data["rollout_log_probs"], wrong), groups=2)
