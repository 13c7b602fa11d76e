"""The model card that comes with each checkpoint."""

from pathlib import Path

from ctrlkit.core.dial import Dial, plain_number, range_text
from ctrlkit.core.markdown import literal
from ctrlkit.store.manifest import Manifest

FOLDER_PLACEHOLDER = "path/to/this/folder"


def example_value(dial: Dial) -> float:
    """A round value inside the trained range, to show in a sample command."""
    lower, upper = dial.trained
    value = lower + (upper - lower) / 4
    rounded = float(f"{value:.1g}")
    return plain_number(dial.snap(rounded if lower <= rounded <= upper else value))


def example_controls(manifest: Manifest) -> dict[str, float]:
    return {dial.name: example_value(dial) for dial in manifest.dials}


def model_card(manifest: Manifest) -> str:
    usage = [
        "from ctrlkit import ControlledModel",
        "",
        f'model = ControlledModel.from_pretrained("{FOLDER_PLACEHOLDER}")',
        f'print(model.generate("Why is the sky blue?", controls={example_controls(manifest)}).text)',
    ]
    note = "The controls work only through ctrlkit."
    if manifest.method != "feedback":
        note = "The controls work through ctrlkit, or in stock engines after `ctrlkit export`."
    return _card(manifest, "ctrlkit", usage, note)


def exported_card(manifest: Manifest) -> str:
    controls = example_controls(manifest)
    usage = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f'tokenizer = AutoTokenizer.from_pretrained("{FOLDER_PLACEHOLDER}")',
        f'model = AutoModelForCausalLM.from_pretrained("{FOLDER_PLACEHOLDER}")',
        'messages = [{"role": "user", "content": "Why is the sky blue?"}]',
        "inputs = tokenizer.apply_chat_template(",
        f'    messages, controls={controls}, add_generation_prompt=True, return_tensors="pt"',
        ")",
        f"output = model.generate(**inputs, max_new_tokens={2 * manifest.longest_answer})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    note = "A server takes `controls` in `chat_template_kwargs`. The model lands near a value, not on it."
    return _card(manifest, "transformers", usage, note)


def _card(manifest: Manifest, library: str, usage: list[str], note: str) -> str:
    is_local = Path(manifest.base_model).is_absolute()
    base = Path(manifest.base_model).name if is_local else manifest.base_model
    rows = [
        f"| {literal(dial.name)} | {range_text(*dial.trained)} | {literal(_origin(dial))} |"
        for dial in manifest.dials
    ]
    training, weights = manifest.training, "LoRA" if manifest.adapter else "all weights"
    lines = [
        "---",
        *([] if is_local else [f"base_model: {base}"]),
        f"library_name: {library}",
        "pipeline_tag: text-generation",
        "---",
        f"# {literal(base)} with dials",
        "",
        f"Fine-tuned with ctrlkit's `{manifest.method}` method ({weights}), "
        f"for {training['steps']:,} steps on {training['rows']:,} rows of {literal(training['data'])}.",
        "",
        "| Control | Trained range | From |",
        "|---|---|---|",
        *rows,
        "",
        "```python",
        *usage,
        "```",
        "",
        f"{note} The base model's licence and limits still apply.",
    ]
    return "\n".join(lines) + "\n"


def _origin(dial: Dial) -> str:
    return (dial.gauge.package or "a Python object") if dial.gauge else "a labelled column"
