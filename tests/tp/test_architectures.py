"""transformers' models, split with no plan."""

import copy
import functools

import huggingface_hub as hub
import pytest
import torch
import transformers

import shardmesh as sm
from tests import models
from tests.tp import zoo
from tests.tp.parity import check_parity, close, counts, whole

COUNTED = ["llama", "qwen3", "phi3", "gpt2", "bert"]
# Close relatives of other architectures, which run only on the number of ranks that divides them least evenly.
VARIANTS = ["qwen2", "gemma2", "olmo2", "bloom", "qwen3_moe", "bart"]
padded_loss = functools.partial(zoo.loss, padded=True)


@pytest.mark.parametrize(
    ("name", "size"), [(name, size) for name in zoo.ARCHITECTURES for size in ([3] if name in VARIANTS else [2, 3, 4])]
)
def test_losses_and_gradients_match_one_process(ranks, name, size):
    layers = 2 if name in COUNTED or size == 2 else 1
    plan, forward, backward = check_parity(ranks, size, zoo.build(name, layers), padded_loss if size == 3 else zoo.loss)
    assert sum("rowwise" in style or "experts" in style for style in plan.values()) >= 2 * layers + (name != "vit")
    if name in COUNTED:
        # An all-reduce for each of two attention blocks and two MLPs, and one for the embedding or the head.
        # Besides, the inputs' checksums are gathered, and the loss exchanges a few numbers for each token twice.
        assert counts(forward) == {"all_reduce": 5 + 1, "all_gather": 1 + 1}
        # Qwen3's two norms in each attention block are shared by all heads, so their gradients are summed.
        assert counts(backward) == {"all_reduce": 9 if name == "qwen3" else 5}
        # Nothing as large as the logits moves.
        assert max(call.bytes for call in forward + backward) <= 2 * 7 * 24 * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("size", [1, 2])
def test_on_each_device(ranks, device, size):
    check_parity(ranks, size, zoo.build("llama").to(device), zoo.loss)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_between_processes(ranks, backend):
    check_parity(ranks, 2, zoo.build("gpt2"), zoo.loss, backend=backend)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("heads", "kv_heads", "size", "split"), [(9, 3, 2, [6, 3]), (8, 2, 4, [2, 2, 2, 2])])
def test_attention_is_split_by_whole_heads(ranks, heads, kv_heads, size, split, attention):
    options = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "attn_implementation": attention}
    model = zoo.build("llama", 1, hidden_size=72, attention_bias=True, **options)
    _, forward, _ = check_parity(ranks, size, model, padded_loss)
    assert counts(forward)["all_gather"] <= 2  # the inputs' checksums and the loss's statistics

    def local_heads(world):
        attention = sm.parallelize(copy.deepcopy(model), world).model.layers[0].self_attn
        assert attention.o_proj.weight.to_local().shape == attention.q_proj.weight.to_local().shape[::-1]
        return len(attention.q_proj.weight.to_local()) // 4

    assert ranks(local_heads, size) == split


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_more_ranks_than_heads(ranks, name):
    check_parity(ranks, 3, zoo.build(name, 1, num_attention_heads=2, num_key_value_heads=1), zoo.loss)


@pytest.mark.parametrize("name", ["phi3", "gpt2", "gpt_neox"])
def test_fused_weights_keep_their_order(ranks, name):
    model = zoo.build(name)

    def run(world):
        state = sm.parallelize(copy.deepcopy(model), world).state_dict()
        assert list(state) == list(model.state_dict())
        assert all(torch.equal(whole(state[key]), value) for key, value in model.state_dict().items())

    ranks(run, 3)


@pytest.mark.parametrize("experts", ["eager", "batched_mm"])
def test_a_rank_whose_experts_get_no_token(ranks, experts):
    model = zoo.build("mixtral", 1, num_experts_per_tok=1, experts_implementation=experts)
    ids = models.tokens(0, batch=1, length=2)
    check_parity(ranks, 4, model, lambda model: model(ids, labels=ids).loss)


def test_tied_weights_stay_one_parameter_and_logits_stay_split(ranks):
    model, ids = zoo.build("qwen3"), models.tokens(0)
    expected = model(ids, labels=ids)

    def run(world):
        split = sm.parallelize(copy.deepcopy(model), world)
        assert split.lm_head.weight is split.model.embed_tokens.weight
        output = split(ids, labels=ids)
        assert type(output.loss) is torch.Tensor
        assert output.logits.to_local().shape == (2, 7, 31 - world.rank)
        close(output.logits, expected.logits)

    ranks(run, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_dropout(ranks, reentrant):
    model = zoo.build("gpt2", resid_pdrop=0.2, embd_pdrop=0.1, attn_pdrop=0.2, attn_implementation="eager")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    _, _, backward = check_parity(ranks, 2, model, zoo.loss)
    assert "all_gather" not in counts(backward)  # recomputing checks no inputs


def test_autocast(ranks):
    model, ids = zoo.build("gpt2"), models.tokens(0)

    def logits(model):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(ids, labels=ids)
        output.loss.backward()
        return whole(output.logits).detach()

    expected = logits(copy.deepcopy(model))
    for actual in ranks(lambda world: logits(sm.parallelize(copy.deepcopy(model), world)), 2):
        torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("name", "norms", "size"), [("llama", "*norm", 2), ("qwen3", "*norm", 3), ("gpt2", "*.ln_?", 3)]
)
def test_sequence_parallelism(ranks, name, norms, size):
    model = zoo.build(name)
    plan = {**sm.TensorParallelPlan(model, size), norms: "sequence_parallel"}
    _, forward, backward = check_parity(ranks, size, model, zoo.loss, plan)
    assert counts(forward)["reduce_scatter"] == 4
    assert counts(backward)["reduce_scatter"] == 5


GENERATION = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
    "beams": {"num_beams": 3, "do_sample": False},
    "static": {"do_sample": False, "cache_implementation": "static"},
}


@pytest.mark.parametrize("mode", GENERATION)
@pytest.mark.parametrize(("name", "size"), [("llama", 3), ("gpt2", 2), ("t5", 2)])
def test_generate(ranks, name, size, mode):
    model, ids = zoo.build(name, 2 if mode == "greedy" else 1).eval(), models.tokens(0)
    mask = (torch.arange(7) >= torch.tensor([[2], [0]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 5, **GENERATION[mode]}
    torch.manual_seed(0)
    expected = model.generate(ids, **options)

    def run(world):
        split = sm.parallelize(copy.deepcopy(model), world)
        torch.manual_seed(world.rank)
        with sm.comm.record() as calls:
            tokens = split.generate(ids, **options)
        assert type(tokens) is torch.Tensor
        assert torch.equal(tokens, expected)
        assert mode == "static" or not [call for call in calls if "fallback" in call.label]

    ranks(run, size)


def test_a_decoding_loop_keeps_its_cache_split(ranks):
    model = zoo.build("llama").eval()

    @torch.inference_mode()
    def decode(model):
        output, tokens = model(models.tokens(0)), []
        name = "cache" if "cache" in output else "past_key_values"
        for _ in range(3):
            token = output.logits[:, -1].argmax(-1, keepdim=True)
            tokens.append(token.tolist())
            output = model(token, **{name: output[name]})
        return tokens, output[name].layers[0].keys

    def run(world):
        tokens, keys = decode(sm.parallelize(copy.deepcopy(model), world))
        assert keys.to_local().shape == (2, 2, 10, 4)
        return tokens

    assert ranks(run, 2) == [decode(model)[0]] * 2


def pretrained(name):
    """The tokenizer and model, from the cache if they are there. An unreachable hub is not retried."""

    def load(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
        return transformers.AutoTokenizer.from_pretrained(name, **options), model

    if all(isinstance(hub.try_to_load_from_cache(name, file), str) for file in ("model.safetensors", "tokenizer.json")):
        return load(local_files_only=True)
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
        return load()
    except Exception as error:  # The hub's HTTP client raises errors of its own, which are not OSErrors.
        pytest.skip(f"{name} is not cached, and cannot be downloaded from the hub: {error!r}")


@pytest.mark.timeout(600)  # the first run downloads
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
@pytest.mark.long
def test_pretrained_models_generate_the_same_tokens(ranks, name):
    tokenizer, model = pretrained(name)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    options = {**prompt, "min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    expected = model.generate(**options)
    # Splitting only reads the weights, so the copies can share their memory.
    copies = [copy.deepcopy(model, {id(p): torch.nn.Parameter(p.detach()) for p in model.parameters()}) for _ in "01"]

    def run(world):
        split = sm.parallelize(copies[world.rank], world)
        assert all(isinstance(p, sm.DTensor) for key, p in split.named_parameters() if p.ndim == 2 and "wpe" not in key)
        split(**prompt)  # The first call makes the weights that are not split equal.
        with sm.comm.record() as calls:
            assert torch.equal(split.generate(**options), expected)
        assert counts(calls)["all_reduce"] == 8 * (2 * model.config.num_hidden_layers + 1)
        assert counts(calls)["all_gather"] == 8 * 2 + 1  # inputs and logits

    ranks(run, 2)


def test_save_pretrained_into_a_folder_for_each_rank_is_refused(ranks, tmp_path):
    model = zoo.build("llama")

    def run(world):
        with pytest.raises(sm.CheckpointError, match="different paths"):
            sm.parallelize(copy.deepcopy(model), world).save_pretrained(tmp_path / str(world.rank))

    ranks(run, 2)
    assert not list(tmp_path.rglob("*.safetensors"))
