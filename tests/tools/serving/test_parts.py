"""What the server is given, without starting one."""

import socket

import pytest
import torch
import transformers as tf

from hf_specsample import last_stats
from hf_specsample.runners import compat
from hf_specsample.tools.cli.main import main
from hf_specsample.tools.serving import guards

from ... import families, toys
from ...oracle import plain
from ..text.tokenizers import byte_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    t5 = tf.T5Config(vocab_size=toys.VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    models = dict(zip(["target", "draft"], toys.pair(), strict=True), t5=t5)
    for name, model in models.items():
        model.save_pretrained(folder / name)
        toys.tokenizer(chat=True).save_pretrained(folder / name)
    toys.causal_lm(vocab_size=256).save_pretrained(folder / "other")
    byte_tokenizer().save_pretrained(folder / "other")
    families.adapted(tf.AutoModelForCausalLM.from_pretrained(folder / "target")).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def sources(sources, folder, monkeypatch):
    monkeypatch.chdir(folder)
    return sources


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--early-exit 1",
        "--draft other --other-tokenizer",
        "--draft draft --target adapter",
        "--draft draft --max-memory cpu=150KB --cache-tokens 0",
    ],
)
def test_every_kind_of_draft_and_target_is_served(sources, flags):
    assert main(["serve", "--port", "0", "--target", "target", "--draft-length", "3", *flags.split()]) == 0
    (source,) = sources
    reference = toys.causal_lm()
    expected = plain(families.adapted(reference) if "adapter" in flags else reference, **toys.prompts(30))
    state = torch.get_rng_state()
    model = source.model()
    assert torch.equal(torch.get_rng_state(), state)
    inputs = {name: value.to(model.device) for name, value in toys.prompts(30).items()}
    assert torch.equal(plain(model, **inputs, tokenizer=source.processor(), streamer=None), expected)
    stats = last_stats(model._target)
    assert stats.drafted and stats.fallback is None and source.configs()[0].model_type == "llama"


@pytest.mark.parametrize(
    "settings",
    [
        dict(assistant_model="folder"),
        dict(assistant_tokenizer="folder"),
        dict(assistant_early_exit=1),
        dict(use_mtp=True),
        dict(custom_generate="folder"),
        dict(custom_generate=""),
        dict(generation_config=dict(speculative_config=dict(draft="folder"))),
        dict(speculative_config=dict(draft="self")),
        dict(speculative_config=dict(draft=None)),
    ],
    ids=str,
)
def test_a_request_cannot_choose_what_is_loaded(settings):
    with pytest.raises(ValueError, match="a request cannot"):
        guards.check_settings(settings)


@pytest.mark.parametrize("config", ["self", dict(length=3), dict(draft_length=1000)], ids=str)
def test_a_bad_option_is_the_requests_fault(config):
    with pytest.raises(ValueError, match=r"speculative_config|draft_length"):
        guards.check_settings(dict(speculative_config=config))


def test_a_message_cannot_name_a_file(sources, tmp_path):
    tf.WhisperConfig().save_pretrained(tmp_path)
    processor = tf.WhisperProcessor(tf.WhisperFeatureExtractor(), toys.tokenizer())
    processor.save_pretrained(tmp_path)
    assert main(["serve", "--port", "0", "--target", str(tmp_path)]) == 0

    def render(url):
        chat = [dict(role="user", content=[dict(type="audio", url=url)])]
        served = sources[0].processor()
        served.chat_template = "{{ messages[0].content[0].type }}"
        return served.apply_chat_template(chat)

    assert render("data:audio/wav;base64,AAAA") == "audio"
    for url in (str(tmp_path / "config.json"), (tmp_path / "config.json").as_uri()):
        with pytest.raises(ValueError, match="cannot name a file"):
            render(url)


def vision_processor(template):
    images = tf.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    return tf.LlavaProcessor(images, toys.tokenizer(), patch_size=4, chat_template=template)


@pytest.mark.parametrize(
    "values",
    [
        dict(images="photo.png"),
        dict(images=["photo.png"]),
        dict(processor_kwargs=dict(images="photo.png")),
        dict(chat_template="{{ 1 }}"),
        dict(mood=["calm"]),
    ],
    ids=str,
)
def test_template_values_cannot_reach_the_processor(values):
    processor, chat = vision_processor("{{ mood }} images"), [dict(role="user", content="Hi")]
    assert guards.render_checked(processor, {}, chat, mood="calm", enable_thinking=False) == "calm images"
    with pytest.raises(ValueError, match="a request cannot set"):
        guards.render_checked(processor, {}, chat, **values)


def test_the_command_lines_template_values_need_not_be_plain():
    values = dict(moods=["calm"])
    assert guards.render_checked(vision_processor("{{ moods[0] }}"), values, [dict(content="Hi")], **values) == "calm"


@pytest.mark.parametrize(("brings", "expected"), [("processor", "tuned"), ("tokenizer", "tuned"), ("nothing", "base")])
def test_a_vision_adapter_is_served_with_what_it_brings(sources, tmp_path, brings, expected):
    base, adapter, own = tmp_path / "base", tmp_path / "adapter", vision_processor("tuned")
    families.llava()[0].save_pretrained(base)
    vision_processor("base").save_pretrained(base)
    families.adapted(tf.AutoModelForImageTextToText.from_pretrained(base)).save_pretrained(adapter)
    own.tokenizer.add_tokens(["<tuned>"])
    own.tokenizer.chat_template = "tuned"
    if brings != "nothing":
        (own if brings == "processor" else own.tokenizer).save_pretrained(adapter)
    assert main(["serve", "--port", "0", "--target", str(adapter)]) == 0
    processor = sources[0].processor()
    assert processor.apply_chat_template([dict(role="user", content="Hi")]) == expected
    assert processor.image_processor and (f"<{expected}>" in processor.tokenizer.get_vocab()) == (expected == "tuned")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--target", "./missing"], "neither a folder"),
        (["--target", "t5"], "is an encoder-decoder model"),
        (["--draft-length", "999"], "draft_length must be"),
        (["--port", "65536"], "a port from 0"),
        (["--host", ""], "--host is empty"),
    ],
)
def test_bad_input_is_one_line_before_anything_starts(sources, flags, cause, capsys):
    assert main(["serve", "--port", "0", "--target", "target", *flags])
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 1 and not sources


def test_a_port_in_use_is_named_before_the_model_loads(sources, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--target", "target", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err and not sources


def test_an_older_transformers_is_told_which_release_it_needs(monkeypatch, capsys):
    monkeypatch.setattr(compat.tf, "__version__", "5.24.1")
    assert main(["serve", "--port", "0", "--target", "unused"]) == 1
    assert "needs transformers 5.25 or later" in capsys.readouterr().err
