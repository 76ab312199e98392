"""The secrets that a diff or a traceback would show, and the code that must stay readable."""

import base64
import random

import pytest

from traincore import redact
from traincore._folder.post_mortem.code_secrets import hide_secrets


@pytest.mark.parametrize(
    ("is_python", "lines"),
    [
        (
            True,
            [
                'PASSWORD = "dragon"',
                "api_key: str = 'dragon'",
                'os.environ["WANDB_API_KEY"] = "dragon"',
                'key = os.getenv("DB_PASSWORD", "dragon")',
                'parser.add_argument("--api-key", type=str, default="dragon")',
                'headers = {"Authorization": f"Bearer dragon"}',
                'connect(user="me", password="it\\"s a dragon")',
                'os.system("login --password dragon")',
                'secret = """dragon',
                "# the password: dragon",
                'url = "postgres://me:dragon@db/runs"',
                ", ".join(f'password{n}="dragon"' for n in range(500)),
            ],
        ),
        (
            False,
            [
                "  password: the red dragon",
                "export HF_TOKEN=dragon",
                "python train.py --lr 3 --api-key dragon",
                '{"lr": 3, "clientSecret": "dragon"}',
                '"password": dragon',
                "aws_secret_access_key = dragon",
                "-----BEGIN RSA PRIVATE KEY-----\n+dragon\n+-----END RSA PRIVATE KEY-----",
            ],
        ),
    ],
)
def test_what_follows_a_secrets_name_is_hidden(is_python, lines):
    shown = [hide_secrets(f"+{line}", is_python=is_python) for line in lines]
    assert [line for line in shown if "dragon" in line or "[hidden]" not in line] == []
    assert redact("a dragon, password=dragon") == "a dragon, password=dragon"


def test_random_text_is_hidden_under_any_name():
    generator = random.Random(0)
    for _ in range(200):
        data = generator.randbytes(30)
        for token in (data.hex()[:40], base64.b64encode(data).decode()):
            assert (
                hide_secrets(f'+login(key="{token}")', is_python=True) == '+login(key="[hidden]")'
            )


def test_ordinary_code_stays():
    code = """
+model = Qwen2VLForConditionalGeneration.from_pretrained("Qwen/Qwen2-VL-7B-Instruct")
+tokenizer = AutoTokenizer.from_pretrained("bert-base-uncased", pad_token="[PAD]")
-token = tokenizer.decode(ids, "strict")
+hf_token = os.environ["HF_TOKEN"]
+password = getpass()  # don't pass the password on
 folder = "runs/imagenet21k/vit_b_16_lr_1e-4_bs_256"
+block, epsilon = Conv2dNormActivation, 0.000000000001
+data = "/mnt/nfs/u1/c4/en"
+sorted(rows, key="loss")
"""
    assert hide_secrets(code, is_python=True) == code
    settings = "+max_tokens: 512\n+eos_token: </s>\n+credentials_file: ~/.aws/credentials"
    assert hide_secrets(settings, is_python=False) == settings
