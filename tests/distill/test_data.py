"""The trainer's prompts are those that will be served, and it says so when they cannot be."""

import pytest

from tests import toys
from tests.distill.helpers import pair, trainer

SERVED = "<s>user: {}</s><s>assistant: "


def test_templated_rows_are_trained_on_and_held_out_as_served(tmp_path):
    rows = [SERVED.format("a"), {"text": SERVED.format("b") + "reply</s>"}, "c", "d"]
    with pytest.warns(UserWarning, match="chat template in them already"):
        subject = trainer(tmp_path, *pair(), rows, chat=True, held_out=[SERVED.format("d")])
    prompts = [toys.tokenizer().decode(sample.prompt) for sample in subject.train_dataset]
    assert prompts == [SERVED.format(text) for text in "abc"]


@pytest.mark.filterwarnings("error:the target has no chat template")
def test_a_template_among_the_arguments_serves_a_tokenizer_that_has_none(tmp_path):
    arguments = dict(chat_template="Q {{ messages[0].content }} {{ opening }}", opening="A")
    subject = trainer(tmp_path, *pair(), ["a"], held_out=["b"], chat_template_kwargs=arguments)
    assert toys.tokenizer().decode(subject.train_dataset[0].prompt) == "Q a A"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_prompt_length=28), "are left out"),
        (dict(chat_template_kwargs={"enable_thinkng": False}), "no chat template that reads enable_thinkng"),
    ],
)
def test_a_warning_points_at_the_callers_line(settings, message, tmp_path):
    with pytest.warns(UserWarning, match=message) as told:
        trainer(tmp_path, *pair(), chat=True, **settings)
    assert [warning.filename for warning in told if message in str(warning.message)] == [trainer.__code__.co_filename]
