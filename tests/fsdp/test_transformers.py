import pytest
import torch
import transformers

import shardmesh as sm
from tests import models
from tests.fsdp.parity import (
    GPU_BACKENDS,
    assert_same,
    backward_both,
    data,
    device,
    everywhere,
    on_both,
    pair,
    train,
)

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}


def language_loss(model, rank, step):
    batch = models.tokens(100 * step + rank, length=5 + rank).to(device())
    return model(batch, labels=batch).loss


@pytest.mark.parametrize("backend", ["simulated", "shm", "gloo", *GPU_BACKENDS])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_losses_gradients_and_weights_match_one_process(ranks, build, size, backend):
    def run(world):
        model, reference = pair(build, dtype=torch.float32)
        train(model, reference, language_loss, steps=3, **ROUNDING)

    ranks(run, size, backend=backend)


@everywhere
@pytest.mark.parametrize("way", ["ours", "reentrant", "non-reentrant"])
def test_recomputation_with_a_key_value_cache(ranks, way, backend):
    def build():
        model = models.gpt2()
        if way != "ours":
            model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
        return model

    def run(world):
        train(*pair(build, activation_checkpointing=way == "ours"), language_loss, **ROUNDING)

    ranks(run, 2, backend=backend)


@everywhere
def test_generate_stops_at_different_lengths(ranks, backend):
    def run(world):
        model, reference = pair(models.llama)
        train(model, reference, language_loss, steps=1, **ROUNDING)
        settings = {"max_new_tokens": 1 + 3 * world.rank, "do_sample": False, "eos_token_id": None}
        prompt = models.tokens(world.rank).to(device())
        assert torch.equal(model.generate(prompt, **settings), reference.generate(prompt, **settings))
        train(model, reference, language_loss, steps=1, **ROUNDING)

    ranks(run, 3, backend=backend)


def generate_on_the_first_rank(world):
    model, reference = pair(models.llama)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for step in range(2):
        backward_both(model, reference, language_loss, step, **ROUNDING)
        for optimizer in optimizers * 2:
            optimizer.step()
            if world.rank == 0 and optimizer is optimizers[1]:
                prompt = models.tokens(step).to(device())
                assert torch.equal(model.generate(prompt, max_length=12), reference.generate(prompt, max_length=12))
    assert_same(model, reference, **ROUNDING)


def test_generate_on_one_rank_in_shared_memory(ranks):
    ranks(generate_on_the_first_rank, 3, backend="shm")


def test_generate_on_one_rank_is_an_error_on_every_rank_over_gloo(ranks):
    def run(world):
        model, _ = pair(models.llama)
        with pytest.raises(sm.RankMismatchError, match="FSDP inference"):
            model.generate(models.tokens(0), max_length=9) if world.rank == 0 else language_loss(model, 1, 0)

    ranks(run, 2, backend="gloo")


@on_both
def test_float32_adapters_on_a_bfloat16_base(ranks, backend):
    def run(world):
        import peft

        def build():
            lora = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
            return peft.get_peft_model(models.llama().bfloat16(), lora)

        model, reference = pair(build, dtype=None)
        assert {p.dtype for p in model.parameters()} == {torch.float32, torch.bfloat16}
        train(model, reference, language_loss, steps=1, **ROUNDING)

    ranks(run, 2, backend=backend)


def test_lora_added_after_sharding_is_named(ranks):
    def run(world):
        import peft

        model, _ = pair(models.llama)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["q_proj"]), model.module)
        with pytest.raises(RuntimeError, match=r"layers\.0\.self_attn\.q_proj\.lora_A.*after FSDP"):
            language_loss(model, world.rank, 0)

    ranks(run, 2)


@everywhere
def test_an_encoder_decoder_is_divided_into_its_blocks(ranks, backend):
    def build():
        settings = {"d_model": 12, "d_kv": 4, "d_ff": 17, "num_layers": 2, "num_heads": 3, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=models.VOCABULARY, decoder_start_token_id=0, **settings)
        return transformers.T5ForConditionalGeneration(config)

    def run(world):
        model, reference = pair(build)
        assert model.plan["decoder.block.1.layer.0.SelfAttention.q.weight"].layer == "decoder.block.1"
        train(model, reference, language_loss, **ROUNDING)
        prompt = models.tokens(world.rank).to(device())
        assert torch.equal(model.generate(prompt, max_length=5), reference.generate(prompt, max_length=5))

    ranks(run, 2, backend=backend)


SMALL = {"hidden_size": 12, "intermediate_size": 17, "num_hidden_layers": 2, "num_attention_heads": 3}


def mixtral():
    settings = {"num_key_value_heads": 1, "num_local_experts": 7, "experts_implementation": "eager"}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=models.VOCABULARY, **SMALL, **settings)
    )


def bert():
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=models.VOCABULARY, **SMALL, **settings))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL))


def image_loss(model, rank, step):
    return model(data(rank, step, 2, 3, 8, 8)).logits.sin().mean()


@pytest.mark.parametrize("backend", ["simulated", *GPU_BACKENDS])
@pytest.mark.parametrize(("build", "loss"), [(mixtral, language_loss), (bert, language_loss), (vit, image_loss)])
def test_other_architectures(ranks, build, loss, backend):
    ranks(lambda world: train(*pair(build), loss, **ROUNDING), 2, backend=backend)
