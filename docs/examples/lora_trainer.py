"""Teach DistilGPT2 to write shipping reports, with LoRA and the Hugging Face Trainer.

Kill it at any time, and start it again. Only the import of `Trainer` and its argument
`traincore` belong to traincore.
"""

import argparse
import itertools
import random

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
    set_seed,
)

from traincore_transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="runs/lora")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--samples", type=int, default=136, help="how many to train on, up to 136")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--save-steps", type=int, default=10, help="how often to evaluate and save")
arguments = parser.parse_args()
set_seed(0)

reports = [
    f"{area}: wind {wind} {force}, {weather}."
    for area, wind, force, weather in itertools.product(
        ["North Cape", "Gull Bank", "Outer Sound"],
        ["north", "east", "south", "west"],
        [3, 5, 7, 9],
        ["fair", "rain later", "fog patches"],
    )
]
random.shuffle(reports)

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.eos_token
samples = [tokenizer(report) for report in reports]
lora = LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, lora_dropout=0.05, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model), lora)

trainer = Trainer(
    model=model,
    args=TrainingArguments(
        arguments.folder,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=arguments.save_steps,
        save_steps=arguments.save_steps,
        save_total_limit=2,
        load_best_model_at_end=True,
        report_to="none",
    ),
    train_dataset=samples[8:][: arguments.samples],
    eval_dataset=samples[:8],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    # Save the adapter without the pretrained weights, and copy it during the next step.
    traincore={"extra_plugins": {"checkpoint": {"frozen": "skip", "overlap": True}}},
)
trainer.train()
trainer.save_model(f"{arguments.folder}/adapter")

print(f"Held-out loss: {trainer.state.best_metric:.3f}")
prompt = tokenizer("Gull Bank:", return_tensors="pt").to(model.device)
tokens = model.eval().generate(**prompt, max_new_tokens=7, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
