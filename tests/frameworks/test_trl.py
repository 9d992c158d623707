"""The real GRPO of TRL, under the launcher."""

import json
import sys

import pytest

from tests.frameworks.support import program, total

GRPO = """
    import json, datasets, tokenizers, transformers, trl
    words = ["<pad>", "<eos>", *"abcdefgh"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
        vocab_size=10, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        pad_token_id=0, eos_token_id=1,
    ))
    # The second of each two steps trains on the same completions again.
    settings = trl.GRPOConfig(
        "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_generations=4, num_iterations=2,
        max_completion_length=8, max_steps=4, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True,
        bf16=False,
    )
    trainer = trl.GRPOTrainer(
        model, lambda completions, **_: [float(len(one)) for one in completions], settings, processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["a b", "c d e", "f", "g h a b"] * 4}),
    )
    trainer.train()
    if trainer.is_world_process_zero():
        json.dump([log for log in trainer.state.log_history if "num_tokens" in log][-1], open("last_log.json", "w"))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_ranks_tokens_add_up_to_trls_own_count(processes, job, scrape, tmp_path, ranks):
    torchrun = ("-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2") if ranks > 1 else ()
    variables = ("HF_HUB_OFFLINE=1", "GLOO_SOCKET_IFNAME=lo", "DS_ACCELERATOR=cpu", "TORCHDYNAMO_DISABLE=1")
    launcher = (sys.executable, "-m", "otel_train", "run", "--")
    job("env", *variables, *launcher, program("deepspeed"), *torchrun, processes.unmodified(GRPO))

    metrics, logged = scrape(), json.loads((tmp_path / "last_log.json").read_text())
    assert total(metrics, "training_tokens_total", phase="train") == logged["num_tokens"] > 0
    assert list(metrics.by("rank", "training_step").values()) == [4] * ranks
    assert metrics.value("training_tokens_per_second", phase="train", rank=0) > 0
