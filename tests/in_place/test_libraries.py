"""`fxfuse.compile` under the libraries that people train and serve with. Each recipe runs eagerly, then compiled."""

import copy
import functools

import pytest
import torch
from torch.testing import assert_close

import fxfuse
from benchmarks.inductor import count_regions

hf = pytest.importorskip("transformers")

OPTIONS = {"executor": "reference", "force": True}
WORDS = ["<pad>", "<eos>", *(f"w{i}" for i in range(97))]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TOKENS, **SIZES, num_key_value_heads=1, initializer_range=0.2))


def lora():
    return pytest.importorskip("peft").LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def text(start, count):
    return "".join(f"{word} " for word in WORDS[start : start + count])


def batch():
    ids, mask = torch.randint(2, len(WORDS), (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def both(recipe, options=None, **arguments):
    """What `recipe(prepare)` returns with a `prepare` that compiles, and with one that does nothing."""
    results = []
    for prepare in (lambda model: fxfuse.compile(model, options=OPTIONS | (options or {}), **arguments), lambda x: x):
        torch.manual_seed(0)
        results.append(recipe(prepare))
    return results


@pytest.fixture
def arguments(tmp_path):
    pytest.importorskip("accelerate")
    return {
        "output_dir": tmp_path,
        "use_cpu": True,
        "bf16": False,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.05,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps its device and its precision for the whole process."""
    yield
    if hf.utils.is_accelerate_available():
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)


def trained(trainer):
    trainer.train()
    steps = [[float(log["loss"]), float(log["grad_norm"])] for log in trainer.state.log_history if "loss" in log]
    assert len(steps) == 3
    return torch.tensor(steps), [x.detach() for x in trainer.model.parameters()]


def test_trainer_with_lora_checkpointing_and_low_memory(graphs, arguments):
    peft = pytest.importorskip("peft")

    def recipe(prepare):
        model = prepare(peft.get_peft_model(llama(), lora()))
        rows = [{key: value[i] for key, value in batch().items()} | {"unused": "text"} for i in range(2)]
        return trained(hf.Trainer(model, hf.TrainingArguments(**arguments, gradient_checkpointing=True), None, rows))

    close(*both(recipe, {"memory": "low"}, loss_only=True))
    assert graphs.count == 1 and graphs.fused("backward", "silu")
    assert 'memory="low"' in graphs.fused("forward", "sumexp")[0].reason


@pytest.mark.gpu
def test_a_lora_fine_tune_follows_eager_on_the_kernels(arguments):
    """With Inductor, under autocast, on padded batches."""
    peft = pytest.importorskip("peft")
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 264}
    arguments |= {"use_cpu": False, "bf16": True, "max_steps": 20, "learning_rate": 0.2}

    def losses(prepare):
        torch.manual_seed(0)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**TOKENS, **sizes, num_key_value_heads=1))
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        rows = [{key: value[i] for key, value in batch().items()} for i in range(2)]
        trainer = hf.Trainer(prepare(model), hf.TrainingArguments(**arguments), None, rows)
        trainer.train()
        return torch.tensor([float(log["loss"]) for log in trainer.state.log_history if "loss" in log])

    found = []
    regions = count_regions(lambda: found.append(losses(lambda model: fxfuse.compile(model, options={"force": True}))))
    wanted = losses(lambda model: model)
    assert regions >= 7 and wanted[-1] < wanted[0] - 0.3
    assert_close(found[0], wanted, atol=0.01, rtol=0)


def test_accelerate_with_mixed_precision_and_a_logged_warning(graphs, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def recipe(prepare):
        config = hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **TOKENS)
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(prepare(hf.GPT2LMHeadModel(config)))
        output = model(**batch())
        accelerator.backward(output.loss)
        accelerator.unwrap_model(model, keep_fp32_wrapper=False).save_pretrained(tmp_path)
        close(hf.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), copy.deepcopy(model).state_dict())
        return output.logits, [output.loss, *(x.grad for x in model.parameters())]

    (logits, got), (_, expected) = both(recipe, loss_only=True)
    assert_close(got, expected, atol=3e-3, rtol=2e-2)
    assert logits is None and graphs.count == 1 and graphs.fused("forward", "sumexp")


@pytest.mark.parametrize("adapter", ["by the trainer", "given"])
def test_sft_trainer(graphs, arguments, adapter):
    trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
    rows = datasets.Dataset.from_list([{"text": text(2, 9)}, {"text": text(20, 6)}])

    def recipe(prepare):
        model = prepare(peft.get_peft_model(llama(), lora()) if adapter == "given" else llama())
        rest = {"processing_class": tokenizer(), "peft_config": lora() if adapter == "by the trainer" else None}
        return trained(trl.SFTTrainer(model, trl.SFTConfig(**arguments), train_dataset=rows, **rest))

    close(*both(recipe))
    assert graphs.count == 1 and graphs.fused("backward", "silu")  # trl checkpoints by default


def test_dpo_trainer(graphs, arguments):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    pairs = [{"prompt": text(i, 3), "chosen": text(i + 10, 5), "rejected": text(i + 30, 3)} for i in (2, 40)]

    def recipe(prepare):
        model = prepare(llama())
        rest = {"train_dataset": datasets.Dataset.from_list(pairs), "processing_class": tokenizer()}
        return trained(trl.DPOTrainer(model, prepare(copy.deepcopy(model)), trl.DPOConfig(**arguments), **rest))

    close(*both(recipe))
    assert graphs.fused("forward", "silu") and graphs.fused("inference", "silu")


def test_generate_with_a_static_cache_through_peft(graphs):
    peft = pytest.importorskip("peft")

    def recipe(prepare):
        model, ids = prepare(peft.get_peft_model(llama(), lora())).eval(), batch()["input_ids"]
        rest = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(ids, cache_implementation="static", disable_compile=True, **rest)
        return output.sequences, output.logits

    close(*both(recipe, loss_only=True))
    assert graphs.count == 2 and graphs.fused("inference", "silu")  # the prompt, and each later token


def test_sentence_transformers(graphs, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    hf.BertModel(hf.BertConfig(**TOKENS, **SIZES, initializer_range=0.2)).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)

    def recipe(prepare):
        model = prepare(library.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True))
        return model.encode([text(2, 9), text(20, 6)], convert_to_tensor=True)

    close(*both(recipe))
    assert graphs.count == 1 and graphs.fused("inference", "gelu")
