"""Which settings are hidden as secrets, and which values are also cut out of other text."""

import base64
import random
import string
import sys
import uuid
from dataclasses import make_dataclass
from pathlib import Path

import pytest

import traincore
from traincore import redact
from traincore._folder.command import without_secrets
from traincore._folder.hparams import hparam_changes, plain_hparams
from traincore._utils import messages

HIDDEN = "[hidden]"
KEY = "9fK2mQ7xLp41Zr8vTn36"

ORDINARY = [
    ("eot_token", "<|endoftext|>"),
    ("placeholder_token", "<cat-toy>"),
    ("fim_prefix_token", "<|reserved_special_token_250|>"),
    ("noise_token", "[MASK]"),
    ("concept_token", "sks"),
    ("concept_token", "p3rs0n"),
    ("concept_token", "watercolour"),
    ("concept_token", "ohwx person"),
    ("concept_token", "<s0><s1>"),
    ("response_token", "### Response:\n"),
    ("turn_token", "<|im_start|>assistant\n"),
    ("oov_token", "@@UNKNOWN@@"),
    ("sentinel_token", "extra_id_0"),
    ("word_token", "▁überraschung"),
    ("think_token", "<\uff5cend▁of▁sentence\uff5c>"),
    ("api_token", "<API>"),
    ("token", "sks"),
    ("token", "<cat-toy>"),
    ("token", "astronaut"),
    ("max_token", 512),
    ("max_token", 100_000_000),
    ("secret_size", 100),
    ("lambda_secret", 0.75),
    ("secret_sauce", True),
    ("use_auth_token", False),
    ("password", None),
    ("credentials_file", "keys/a8f3k2x9/account"),
    ("credentials_path", "s3://bucket-7f3a9c/account.json"),
    ("password_file", "/run/secrets/db"),
    ("google_application_credentials", "/home/me/project-4f9a1c.json"),
    ("private_key", "~/.ssh/id_ed25519"),
    ("api_key_env", "OPENAI_API_KEY"),
    ("hf_token_pooling", "attention"),
    ("run_name", "hf_bert_base_uncased_finetuned_v2"),
]
DISTINCTIVE = [
    *((name, KEY) for name in ("hf_token", "api_token", "auth_token", "github_token", "token")),
    *((name, KEY) for name in ("discord_token", "hfToken", "HF_TOKEN_2", "api_token_prod")),
    *((name, KEY) for name in ("password_prod", "secret_key_base", "secrets", "api_key_file")),
    ("api_token", "k" * 24),
    ("token", "k" * 24),
    ("token", f"<{KEY}>"),
    ("token", f"Bearer {KEY}"),
    ("token", "not-for-anyone-else"),
    ("token", "my-secret"),
    ("telegram_token", "4839574812:AAFD39kkdpWt3ywyRZ"),
    ("service_token", "48395748124839574812"),
    ("aws_secret_access_key", "/JalrXUtnFEMI/K7MDENG/bPxRfiCYzq"),
    ("webhook_url", "https://example.com/hooks/notify"),
    ("webhook_path", f"/hooks/{KEY}"),
    ("credentials", '{"user": "me", "pw": "it"}'),
    ("password", "correct horse battery"),
    ("password", "[s3same-open]"),
    ("password", "/open/sesame"),
    ("password", 20240101),
    ("password", "topsecret"),
]
WORDLIKE = [
    ("password", "pw"),
    ("password", 1234),
    ("db_password", "training"),
    ("hf_token", "abc"),
    ("token", "abc123"),
    ("api_key", "placeholder"),
    ("api_key", "<your key here>"),
    ("secret_sauce", "label_smoothing"),
]


@pytest.fixture(autouse=True)
def _no_secrets_known(monkeypatch):
    monkeypatch.setattr(messages, "_secrets", frozenset())
    monkeypatch.setattr(messages, "_secrets_after_names", frozenset())


@pytest.fixture(params=["hparam", "nested", "flag", "override", "json", "environment"])
def is_hidden(request, monkeypatch):
    """Gives a setting in one of the ways that a user can, and tells whether it is hidden there."""

    def is_hidden(name, value):
        if request.param == "environment":
            monkeypatch.setenv(name.upper() if name.islower() else name, str(value))
            messages.keep_environment_secrets()
            return HIDDEN in redact(f"{name}={value}")
        if request.param in ("hparam", "nested"):
            given = {name: value} if request.param == "hparam" else {"data": {name: [value]}}
            shown = plain_hparams(given)
        else:
            given = {
                "flag": ["train.py", f"--{name.replace('_', '-')}", str(value)],
                "override": ["train.py", f"data.{name}={value}"],
                "json": ["train.py", f"{{'lr': 1, '{name}': '{value}'}}"],
            }[request.param]
            shown = without_secrets(given)
        assert shown == given or HIDDEN in repr(shown)
        return shown != given

    return is_hidden


@pytest.mark.parametrize(("name", "value"), ORDINARY)
def test_an_ordinary_setting_is_left_alone(is_hidden, name, value):
    assert not is_hidden(name, value)
    assert redact(f"a photo of {value}") == f"a photo of {value}"


@pytest.mark.parametrize(("name", "value"), DISTINCTIVE)
def test_a_secret_is_hidden_everywhere(is_hidden, name, value):
    assert is_hidden(name, value)
    assert redact(f"refused {value}.") == f"refused {HIDDEN}."


@pytest.mark.parametrize(("name", "value"), WORDLIKE)
def test_a_secret_that_could_be_a_word_is_hidden_only_after_its_name(is_hidden, name, value):
    assert is_hidden(name, value)
    assert redact(f"the {name} of {value} is {value}") == f"the {name} of {value} is {value}"
    for form in ("Namespace({}='{}')", '{{"{}": "{}"}}', "train.py --{} {}", "['--{}', '{}']"):
        assert redact(form.format(name, value)) == form.format(name, HIDDEN)


def test_random_credentials_of_the_usual_forms_are_never_taken_for_words():
    draw = random.Random(0)
    for _ in range(500):
        for value in (
            draw.randbytes(16).hex(),
            str(uuid.UUID(bytes=draw.randbytes(16))),
            base64.b64encode(draw.randbytes(30)).decode(),
            base64.urlsafe_b64encode(draw.randbytes(12)).decode(),
            "".join(draw.choices(string.ascii_lowercase, k=16)),
        ):
            messages._secrets = frozenset()
            hparams = {"service_token": value, "note": f"use {value}"}
            assert plain_hparams(hparams) == {"service_token": HIDDEN, "note": f"use {HIDDEN}"}
        assert redact("hf_" + "".join(draw.choices(string.ascii_letters, k=34))) == HIDDEN


def test_what_is_inside_a_secret_hparam_is_hidden_too():
    given = {"credentials": {"user": "ada", "port": 5432, "file": Path("a")}, "api": {"key": "k"}}
    assert plain_hparams(given) == {
        "credentials": {"user": HIDDEN, "port": 5432, "file": "a"},
        "api": {"key": HIDDEN},
    }


def test_another_setting_with_the_same_word_is_kept():
    command = ["train.py", "--secret-model", "bert", "--model", "bert"]
    assert without_secrets(command) == ["train.py", "--secret-model", HIDDEN, "--model", "bert"]


def test_a_file_named_for_secrets_does_not_hide_the_next_argument():
    command = ["train.py", "--config", "secrets.yaml", "train", "--use-auth-token", "data.txt"]
    assert without_secrets(command) == command


def test_copies_of_the_command_line_do_not_show_a_short_password(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "dragon", "--subject", "dragon"])
    hparams = {"argv": sys.argv[1:], "line": " ".join(sys.argv[1:]), "prompt": "a dragon"}
    with traincore.Run(tmp_path, hparams=hparams, plugins=[]):
        pass
    stored, words = traincore.read_run(tmp_path), ["--password", HIDDEN, "--subject", "dragon"]
    assert stored.hparams == {"argv": words, "line": " ".join(words), "prompt": "a dragon"}
    assert stored.attempts[0]["command"][1:] == words


@pytest.mark.parametrize(
    ("name", "declared", "value", "is_cut"),
    [
        ("eot_token", False, "<|endoftext|>", False),
        ("credentials_file", False, "account.json", False),
        ("discord_token", False, KEY, True),
        ("login", True, "dragon", True),
        ("eos_token", True, "<cat-toy>", True),
    ],
)
def test_a_plugins_option_is_guessed_alike_unless_declared(tmp_path, name, declared, value, is_cut):
    option = traincore.option("", help="A setting.", secret=declared)
    hooks = {"on_run_start": traincore.hookimpl(lambda self: None)}
    plugin = make_dataclass("Mine", [(name, str, option)], namespace=hooks)
    traincore.Run(tmp_path, plugins=[plugin(**{name: value})])
    assert redact(value) == (HIDDEN if is_cut else value)


def test_what_an_earlier_attempt_hid_is_not_reported_as_changed():
    old = {"eot_token": HIDDEN, "prompt": f"a {HIDDEN}!", "password": 1234, "api_key": None}
    new = {"eot_token": "<eot>", "prompt": "a <cat-toy>!", "password": HIDDEN, "api_key": None}
    assert hparam_changes(old, new) == []
    changes = hparam_changes(old, new | {"prompt": "the <cat-toy>!", "api_key": HIDDEN})
    assert [change.split(":")[0] for change in changes] == ["prompt", "api_key"]
