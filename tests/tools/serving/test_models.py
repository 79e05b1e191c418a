"""Other targets and drafts: adapters, recurrent and wide models, images and sound."""

import base64
import contextlib
import functools
import http.server
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from openai.types.audio import TranscriptionVerbose
from PIL import Image

from hf_specsample.plugin.checkpoints.checkpoint import Checkpoint

from ... import families, toys
from ...kernels import samples
from ..text.tokenizers import byte_tokenizer
from .models import TOKENIZER, plain
from .running import TOKENS, assert_served_with_drafts, refused, started, text_of

PARTS = "{% for m in messages %}{% for p in m.content %}{{ p.text or '}' }}{% endfor %}{% endfor %}{{ mood }}"


@pytest.mark.parametrize(
    "flags",
    [
        "--target target --early-exit 1",
        "--target target --draft other --other-tokenizer",
        "--target adapter --draft draft",
        "--target target --draft draft --max-memory cpu=150KB --cache-tokens 0 --device-map auto",
    ],
)
def test_every_kind_of_draft_and_target_is_served(folder, monkeypatch, flags):
    monkeypatch.chdir(folder)
    toys.causal_lm(vocab_size=256).save_pretrained("other")
    byte_tokenizer().save_pretrained("other")
    families.adapted(tf.AutoModelForCausalLM.from_pretrained(folder / "target")).save_pretrained("adapter")
    assert_served_with_drafts(*flags.split())


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "gemma3_text", "gpt2", "qwen3_5"])
def test_other_families_answer_several_clients(tmp_path, kind):
    pytest.importorskip("transformers", minversion="5.25")
    model = samples.llama(kind) if kind == "qwen3_5" else families.decoder(kind)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    with started("--target", tmp_path) as server, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda seed: text_of(server.ask(temperature=1, seed=seed)), range(3)))
    assert replies == [plain(seed=seed, model=model, do_sample=True, top_k=0) for seed in range(3)]


def test_the_models_own_settings_hold(tmp_path):
    model = toys.causal_lm()
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=7, repetition_penalty=1.3)
    whole = plain(model=model)
    model.generation_config.update(stop_strings=[whole[15:18]], max_new_tokens=2, num_return_sequences=2)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    with started("--target", tmp_path) as server:
        assert text_of(server.ask(temperature=None, seed=0)) == whole[:15]


def test_on_the_kernels_in_bfloat16_a_crowd_changes_no_reply(tmp_path):
    toys.causal_lm(**toys.WIDE, head_dim=64).bfloat16().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    with started("--target", tmp_path) as server, ThreadPoolExecutor(6) as pool:

        def served(number):
            return text_of(server.ask(f"Client {number}" * number, temperature=1, seed=number))

        assert list(pool.map(served, range(6))) == list(map(served, range(6)))


def vision_processor(template=PARTS):
    images = tf.CLIPImageProcessor(size={"shortest_edge": 4}, crop_size={"height": 4, "width": 4})
    token = TOKENIZER.convert_ids_to_tokens(families.IMAGE)
    options = dict(patch_size=2, vision_feature_select_strategy="default", num_additional_image_tokens=1)
    return tf.LlavaProcessor(images, toys.tokenizer(), chat_template=template, image_token=token, **options)


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    families.llava()[0].save_pretrained(folder)
    vision_processor().save_pretrained(folder)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)).save(folder / "a.png")
    return folder


@contextlib.contextmanager
def web_server(folder):
    fetched = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            if self.path != "/moved":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", (folder / "a.png").as_uri())
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}", fetched
        web.shutdown()


@pytest.mark.parametrize("allows_urls", [False, True])
def test_images(vision, allows_urls):
    inputs = vision_processor()(Image.open(vision / "a.png"), "}What?", return_tensors="pt")
    ids = families.llava()[0].generate(**inputs, max_new_tokens=TOKENS)[0, inputs.input_ids.shape[1] :]
    expected, data = TOKENIZER.decode(ids, skip_special_tokens=True), base64.b64encode((vision / "a.png").read_bytes())
    with started("--target", vision, *["--allow-urls"] * allows_urls) as server, web_server(vision) as (web, fetched):

        def look(url, **fields):
            parts = [dict(type="image_url", image_url=dict(url=url)), dict(type="text", text="What?")]
            return text_of(server.ask(parts, **fields))

        url = f"data:image/png;base64,{data.decode()}"
        assert look(url) == expected != text_of(server.ask("What?"))
        assert look(url, stop=expected[5:8]) == expected.partition(expected[5:8])[0]
        question = [dict(type="input_image", image_url=url), dict(type="input_text", text="What?")]
        fields = dict(model=None, input=[dict(role="user", content=question)], max_output_tokens=TOKENS)
        assert server.client.responses.create(**fields).output_text == expected
        bad = [str(vision / "a.png"), (vision / "a.png").as_uri(), "data:image/png;base64,AAAA", f"{web}/moved"]
        for url in bad + [f"{web}/a.png"] * (not allows_urls):
            with refused("messages[0].content[0].image_url"):
                look(url)
        with refused("content[128].image_url: a request may have"):
            server.ask([dict(type="image_url", image_url=f"data:;base64,{data.decode()}")] * 129)
        with mock.patch("hf_specsample.tools.serving.media._MOST_PIXELS", 40), refused("content[2].image_url"):
            server.ask([dict(type="image_url", image_url=f"data:;base64,{data.decode()}")] * 3)
        assert look(f"{web}/a.png") == expected if allows_urls else not fetched
        assert text_of(server.ask("What", chat_template_kwargs=dict(mood="?"))) == text_of(server.ask("What?"))
        for values in (dict(images=bad[0]), dict(processor_kwargs=dict(images=bad[0]))):
            with refused("chat_template_kwargs"):
                server.ask(chat_template_kwargs=values)


@pytest.mark.parametrize(("brings", "expected"), [("processor", "tuned"), ("tokenizer", "tuned"), ("nothing", "base")])
def test_a_vision_adapter_is_served_with_what_it_brings(tmp_path, brings, expected):
    base, adapter, own = tmp_path / "base", tmp_path / "adapter", vision_processor("tuned")
    families.llava()[0].save_pretrained(base)
    vision_processor("base").save_pretrained(base)
    families.adapted(tf.AutoModelForImageTextToText.from_pretrained(base)).save_pretrained(adapter)
    own.tokenizer.add_tokens(["<tuned>"])
    own.tokenizer.chat_template = "tuned"
    if brings != "nothing":
        (own if brings == "processor" else own.tokenizer).save_pretrained(adapter)
    processor = Checkpoint.find(adapter).processor()
    assert processor.apply_chat_template([dict(role="user", content="Hi")]) == expected
    assert processor.image_processor and (f"<{expected}>" in processor.tokenizer.get_vocab()) == (expected == "tuned")


@pytest.mark.hub
def test_whisper():
    name, rate = "openai/whisper-tiny", 16_000
    time = np.arange(35 * rate) / rate
    sound = (np.sin(2 * np.pi * time * (200 + 80 * np.floor(time % 5))) * (time % 1 < 0.6) / 4).astype(np.float32)
    processor, model = tf.AutoProcessor.from_pretrained(name), tf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    model.generation_config.max_length = 16  # a model that hears no words may not stop

    def wav(samples):
        soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
        return "sound.wav", file.getvalue()

    def expected(samples, **settings):
        options = dict(truncation=False, padding="longest") if len(samples) > 30 * rate else {}
        inputs = processor(samples, sampling_rate=rate, return_attention_mask=True, return_tensors="pt", **options)
        with torch.no_grad():
            return processor.decode(model.generate(**inputs, **settings)[0], skip_special_tokens=True).strip()

    with started("--target", name) as server:
        server.worker._base.generation_config.max_length = 16
        create, short = functools.partial(server.client.audio.transcriptions.create, model=name), sound[: 2 * rate]
        told = dict(language="fr", prompt_ids=processor.get_prompt_ids("Le phare", return_tensors="pt"))
        text = create(file=wav(short), language="fr", prompt="Le phare", response_format="text", temperature=1e-40)
        assert text.strip() == expected(short, **told) != expected(short)
        whole = create(file=wav(sound), language="en", response_format="verbose_json")
        whole = TranscriptionVerbose.model_validate(whole.to_dict())
        assert whole.text == expected(sound, language="en", return_timestamps=True)
        assert (whole.duration, whole.language) == (35, "english") and whole.segments[-1].end > 30
        assert create(file=wav(short), response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
        for field, value in dict(language="xx", file=("a.wav", b"noise"), timestamp_granularities=["word"]).items():
            with refused(field):
                create(**dict(file=wav(short)) | {field: value})
        with refused("file"):
            create(file=wav(short * np.nan))
        with refused("model"):
            server.ask()
