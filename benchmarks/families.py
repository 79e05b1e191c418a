"""How near the memory limit each model family's pass is, on random bfloat16 weights at published widths.

    python -m benchmarks.families [NAME ...]

The models have fewer layers and a small vocabulary, so that all fit in memory and are timed in turn.
"""

import argparse
import functools
import random
import statistics

import numpy as np
import torch
import transformers as tf

from hf_specsample.runners import compat
from hf_specsample.runners.base import Feed
from hf_specsample.runners.choice import on_cpu
from hf_specsample.runners.cpu.rounding import rounded_model
from hf_specsample.runners.cpu.swap import fast_kernels, reading, scoring
from hf_specsample.runners.store import KVStore

from . import timer

VOCAB, CONTEXT, WIDE = 8192, 128, 5


def sizes(hidden, inner, layers, heads, kv_heads, head_dim, **others):
    attention = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim)
    tokens = dict(vocab_size=VOCAB, tie_word_embeddings=False)
    return dict(hidden_size=hidden, intermediate_size=inner, num_hidden_layers=layers, **attention, **tokens, **others)


_E2B = dict(num_kv_shared_layers=5, use_double_wide_mlp=True, vocab_size_per_layer_input=VOCAB)
CONFIGS = {
    "Llama (SmolLM2-1.7B)": lambda: tf.LlamaConfig(**sizes(2048, 8192, 8, 32, 32, 64)),
    "Qwen3.5 (2B)": lambda: tf.Qwen3_5TextConfig(**sizes(2048, 6144, 8, 8, 2, 256, linear_num_value_heads=16)),
    "Gemma 3 (1B)": lambda: tf.Gemma3TextConfig(**sizes(1152, 6912, 18, 4, 1, 256, sliding_window=512)),
    "Gemma 4 (E2B)": lambda: tf.Gemma4TextConfig(
        **sizes(1536, 6144, 10, 8, 1, 256, layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 2, **_E2B)
    ),
    "Qwen3 MoE (30B-A3B)": lambda: tf.Qwen3MoeConfig(**sizes(2048, 6144, 5, 32, 4, 128, moe_intermediate_size=768)),
    "Llama with a LoRA": lambda: tf.LlamaConfig(**sizes(2048, 8192, 8, 32, 32, 64)),
}


def build(name):
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=torch.bfloat16)
    noise, weights = (0.02 * torch.randn(1 << 22)).bfloat16(), {}  # drawing all of them would take minutes
    for key, like in model.state_dict().items():
        weights[key] = torch.ones_like(like, device="cpu")
        for part in weights[key].view(-1).split(len(noise) // 2) if like.ndim > 1 else ():
            part.copy_(noise[random.randrange(len(noise) // 2) :][: len(part)])
    model = type(model).from_pretrained(None, config=model.config, state_dict=weights, dtype=torch.bfloat16)
    if "LoRA" in name:
        import peft

        peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return model.eval()


def bytes_read(model, ids, width):
    """By a pass over the last `width` of `ids`. Of the experts, only the chosen ones count."""
    chosen = []

    def count(experts, args):
        share = len(args[1][-width:].unique()) / experts.num_experts
        chosen.append(share * (experts.gate_up_proj.nbytes + experts.down_proj.nbytes))

    hooks = [module.register_forward_pre_hook(count) for module in filter(compat.is_plain_experts, model.modules())]
    if hooks:
        model(ids)
    for hook in hooks:
        hook.remove()
    weights = model.named_parameters()
    return sum(chosen) + sum(own.nbytes for key, own in weights if "embed_tokens" not in key and ".experts." not in key)


def passes_of(model, ids):
    """Each is over the tokens after the context, and is then taken back."""
    store = KVStore([window for _, window in compat.attention_layers(model.config)])
    rows, copy = [store.add()], rounded_model(model, bits=4)
    target, draft = on_cpu(model, store), on_cpu(copy.view, store)

    def run(runner, start, width):
        logits = runner.run(Feed(rows, ids[:, start : start + width], np.ones((1, width), bool), width)).logits
        store.keep(rows[0], start)
        return logits

    def step_of_copy():
        with copy.with_tables():
            run(draft, CONTEXT, 1)

    with reading():
        target.run(Feed(rows, ids[:, :CONTEXT], np.ones((1, CONTEXT), bool)))
    store.keep(rows[0], CONTEXT)
    return [*(functools.partial(run, target, CONTEXT, width) for width in (1, WIDE)), step_of_copy]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names to time beside Llama; by default, all")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    torch.manual_seed(0)
    random.seed(0)
    llama, *others = CONFIGS
    names = [llama, *(name for name in others if any(part in name for part in options.names or [""]))]
    models, ids = {name: build(name) for name in names}, torch.randint(VOCAB, (1, CONTEXT + WIDE))
    read = {name: [bytes_read(models[name], ids[:, : CONTEXT + n], n) for n in (1, WIDE)] for name in names}
    with fast_kernels(list(models.values())), scoring():
        passes = {name: passes_of(model, ids) for name, model in models.items()}
        seconds = {(name, index): [] for name in names for index in range(3)}
        for _ in range(options.repeats):
            for name, index in random.sample(list(seconds), len(seconds)):
                seconds[name, index].append(timer.seconds(passes[name][index]))
        same = {name: torch.equal(passes[name][0](), passes[name][1]()[:, :1]) for name in names}
    times = {name: [statistics.median(seconds[name, index]) for index in range(3)] for name in names}
    rates = {name: [size / own for size, own in zip(read[name], times[name], strict=False)] for name in names}
    print("| Shape | GB/s | Over Llama's | Five tokens over one | The same, over Llama's | 4-bit step | Same bits |")
    for name in names:
        (one, _, step), wide = times[name], rates[name][0] / rates[name][1]
        figures = rates[name][0] / rates[llama][0], wide, wide * rates[llama][1] / rates[llama][0], step / one
        print(f"| {name} | {rates[name][0] / 1e9:.1f} | {' | '.join(f'{x:.2f}' for x in figures)} | {same[name]} |")


if __name__ == "__main__":
    main()
